"""The Prometheus page. `page.py` gathers its readings, and each `*_families.py` turns some of them into metrics."""

"""Prometheus metrics under Triton's names."""

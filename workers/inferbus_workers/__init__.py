"""The worker: it loads a model repository, pulls requests, and schedules them onto instance processes."""

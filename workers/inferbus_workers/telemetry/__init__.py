"""Statistics, traces and drift."""

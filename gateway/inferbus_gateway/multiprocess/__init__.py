"""Several gateway processes that act as one server. A hub owns the ports, and keeps its members in step."""

"""gRPC: HTTP/2, the table of methods in `methods.py`, and their handlers.

docs/architecture.md says why it has an HTTP/2 server of its own.
"""

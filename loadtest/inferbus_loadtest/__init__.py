"""Tools that put a server under load."""

LOOPBACK = "127.0.0.1"

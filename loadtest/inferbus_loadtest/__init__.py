"""Tools that put a server under load."""

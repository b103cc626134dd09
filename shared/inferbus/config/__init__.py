"""Triton's model configuration: reading `config.pbtxt`, filling in its defaults, and checking it."""

"""Requests made from users' files, or made up, for the tools that try a model."""

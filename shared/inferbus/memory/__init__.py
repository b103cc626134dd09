"""Shared memory for large tensors."""

"""Requests, tensors, errors and the wire format, as every process sees them."""

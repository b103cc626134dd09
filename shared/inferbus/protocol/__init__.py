"""Requests, tensors and the wire format, as every process sees them."""

"""`inferbus optimize`."""

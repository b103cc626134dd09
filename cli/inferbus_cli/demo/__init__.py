"""`inferbus demo`."""

"""`inferbus doctor`: what is installed, what clashes, and whether each backend computes the right answer."""

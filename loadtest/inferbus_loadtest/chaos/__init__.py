"""`inferbus chaos`: a cluster of its own, numbered requests, and faults."""

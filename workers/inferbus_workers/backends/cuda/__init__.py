"""How the backends run on a GPU. None of it has run on one; see docs/gpus.md.

A *copy stream* moves one batch to the device and back. An *instance* computes one batch at a time, on another stream. A
batch holds an instance only while it computes, so with more copy streams than instances the copies of one batch overlap
the compute of the next. The host waits at the end of each of the three steps, which is all that orders them.
"""

"""How the backends run on a GPU. None of it has run on one; see docs/gpus.md.

A *lane* moves one batch to the device and back, on a stream of its own. An *instance* computes one batch at a time, on
another. A batch holds an instance only while it computes, so with more lanes than instances the copies of one batch
overlap the compute of the next. The host waits at the end of each of the three steps, which is all that orders them.
"""

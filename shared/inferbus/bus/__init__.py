"""The queues between callers and workers: one protocol, in memory and on NATS."""

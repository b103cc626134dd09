"""The worker's side of instances: it starts their processes, and sends them batches."""

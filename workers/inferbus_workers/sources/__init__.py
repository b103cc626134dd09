"""Where a worker's models come from: folders, buckets, and the fleet."""

"""Where a worker's models come from: folders, buckets, and the fleet. `catalog` picks the source by URL scheme.

`base` says what a source promises. `cache` keeps what was fetched, and `snapshots` the copies of folders' models.
"""

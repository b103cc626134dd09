"""What a worker tells others: `statistics` counts, `tally` gathers, and `reporter` writes to the registry."""

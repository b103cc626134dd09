"""Which workers serve which models, and what they have done: one protocol, in memory and on Redis."""

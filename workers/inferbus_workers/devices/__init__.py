"""A worker's GPUs and CPU cores: which instances run where, the memory that they take, and whose batch goes first."""

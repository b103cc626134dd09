"""What `inferbus check`, `doctor` and `optimize` run. No server imports it."""

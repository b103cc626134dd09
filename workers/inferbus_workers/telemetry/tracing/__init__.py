"""Records what happens to traced requests in a worker."""

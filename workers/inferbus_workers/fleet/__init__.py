"""How one worker takes its part in a fleet: what it serves, what it keeps loaded, and which version answers."""

"""What the fleet is asked to serve, and what it serves. `base` has the protocols, for `memory` and `redis`."""

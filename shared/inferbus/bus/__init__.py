"""The queues between callers and workers. `base` has the protocols, which `memory` and `nats` implement."""

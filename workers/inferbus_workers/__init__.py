"""The worker: it loads a model repository, pulls requests, and schedules them onto instance processes.

`worker` wires the parts together. They are met in this order:

    What to load    `sources` offers models, `loading` picks and loads them, and `fleet` places them and runs rollouts
    A request       `fleet.version_set` picks the version, `repository.signature` checks the tensors, and `scheduling`
                    or `ensemble` decides when. `executor` sends it to an `instance`, which runs one of the `backends`
    Telling others  `telemetry` counts, and `fleet.reporter` writes to the registry
"""

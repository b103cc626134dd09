"""The worker: it loads a model repository, pulls requests, and schedules them onto instance processes.

`worker` wires the parts together. They are met in this order:

    What to load    `sources` offers models, `loading` picks and loads them, and `fleet` places them and runs rollouts
    A request       `model` picks the version, `signature` checks the tensors, `scheduling` or `ensemble` decides
                    when, and `instance` runs it on one of the `backends`
    Telling others  `reporting` counts, and writes to the registry
"""

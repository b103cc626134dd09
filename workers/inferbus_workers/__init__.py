"""The worker: it loads a model repository, pulls requests, and schedules them onto instance processes.

`worker` wires the parts together. They are met in this order:

    What to load    `sources` offers models; `control` picks by mode, with `obedience` for orders and `arrivals`
                    for pushes; `fleet` places them and runs rollouts
    Loading         `loader` reads a model with `repository`, and has `building` make each version
    A request       `model` picks the version, `signature` checks the tensors, `scheduling` or `ensemble` decides
                    when, and `instance` runs it on one of the `backends`
    Telling others  `statistics` counts, `tally` gathers, and `reporter` writes to the registry
"""

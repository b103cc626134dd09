"""Which models a worker has loaded.

`desired_state` says which it should have, and `reconciler` makes it so. `control_loop` acts on rollouts and on time.
Both go through `loader`, which reads a model and has `building` make its versions.
"""

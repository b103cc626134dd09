"""Which models a worker has loaded.

`control` picks them by mode, with `obedience` for orders and `arrivals` for pushes. `loader` reads each, and has
`building` make its versions.
"""

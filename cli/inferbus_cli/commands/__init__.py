"""One module for each command, listed in `inferbus_cli.main`.

A server has `run(settings, stopping)`. A tool has `add_arguments(parser)` and `run(flags)`.
"""

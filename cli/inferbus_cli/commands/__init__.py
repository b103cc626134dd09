"""One module for each server command, with a `run(settings, stopping)`."""

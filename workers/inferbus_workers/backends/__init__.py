"""The runtimes. Only `base` and `catalog` may be imported outside an instance process."""

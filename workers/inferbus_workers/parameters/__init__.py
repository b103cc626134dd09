"""The `inferbus.*` parameters of a model's config.

A config that has an unknown one does not load, so each must also be listed in `loading.unsupported`.
"""

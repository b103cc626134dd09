"""Decides which requests an instance runs, and when. Ensembles have a package of their own.

A request goes through `version`, `loaded_version`, a scheduler (`dynamic` or `sequences`) and `batch_executor`.
A new rule goes in a module without I/O: `policy` (what runs next), `batcher`, `queue_rules`, `background` or `slots`.
"""

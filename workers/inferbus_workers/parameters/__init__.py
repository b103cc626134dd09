"""The `inferbus.*` parameters of a model's config."""

"""Ensembles: pipelines whose steps are requests to other models."""

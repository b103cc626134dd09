"""Decides which requests an instance runs, and when. Ensembles have a package of their own."""

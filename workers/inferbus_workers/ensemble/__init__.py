"""Ensembles: pipelines whose steps are requests to other models.

Every request takes one path, in a group of one or more like requests. `scheduler` wires the steps to their models,
`grouping` forms the groups, `branch` takes a group through the steps, and `request` calls them and answers the callers.
"""

"""Works through the jobs of the models that this worker serves, calling them as any caller does."""

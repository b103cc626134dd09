"""The search for a better config: `inferbus tune`."""

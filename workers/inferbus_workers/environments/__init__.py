"""Gives a Python model an environment of its own, from EXECUTION_ENV_PATH or from a requirements.txt."""

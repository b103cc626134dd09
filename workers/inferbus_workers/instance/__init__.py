"""The code that runs in an instance process, and the frames that it exchanges with the worker's `executor`."""

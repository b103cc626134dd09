"""What any process needs, whatever it serves: errors, logs, tasks, child processes, credentials and text."""

__version__ = "0.2.0"

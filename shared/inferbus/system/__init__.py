"""What any process needs, whatever it serves: errors, logs, tasks, child processes, credentials and text."""

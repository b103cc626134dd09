"""What any process needs of its host: logs, tasks, child processes and credentials."""

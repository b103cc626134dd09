"""Instance processes, which run models. `main` is the child's side; `group`, `process` and `lane` are the worker's."""

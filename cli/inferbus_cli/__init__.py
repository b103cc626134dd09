"""The `inferbus` command: flags, and the wiring of the other packages."""

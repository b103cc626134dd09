"""The `inferbus` command: flags, and the wiring of the other packages."""

import sys

OWN_COMMAND = (sys.executable, "-P", "-m", "inferbus_cli")  # -P keeps the working directory off the import path

"""Tells users how to get an optional runtime."""

import shlex
import sys


def install_command(extra: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", f"inferbus[{extra}]"])

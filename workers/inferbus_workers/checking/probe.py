"""Has a child process read a model's file, so that no runtime and no model's code runs in this one."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from inferbus.config.problems import Problem
from inferbus.host import describe_exit
from inferbus_workers.backends.base import Config, ModelSpec

PATIENCE_S = 300

_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_SECRETS = ("INFERBUS_NATS", "INFERBUS_REDIS")


@dataclasses.dataclass
class Verdict:
    completed: Config | None = None  # None where the file could not be read
    mismatches: list[Problem] = dataclasses.field(default_factory=list)  # their place is in the config
    failure: Problem | None = None  # its place is in the model's file
    missing_package: Problem | None = None


def probe(spec: ModelSpec) -> Verdict:
    variables = _NO_TELEMETRY | {name: value for name, value in os.environ.items() if name not in _SECRETS}
    # A file, because models print, and may leave processes behind that would hold a pipe open.
    with tempfile.TemporaryDirectory(prefix="inferbus-check-") as scratch:
        answer = Path(scratch, "verdict.json")
        command = [sys.executable, "-P", "-m", f"{__package__}.child", str(os.getpid()), str(answer)]
        try:
            child = subprocess.run(
                command,
                input=msgspec.json.encode(spec),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=variables,
                timeout=PATIENCE_S,
            )
        except subprocess.TimeoutExpired:
            return Verdict(failure=Problem(f"was not read within {PATIENCE_S} s", "move slow work into initialize"))
        if answer.exists():
            return msgspec.json.decode(answer.read_bytes(), type=Verdict)
    message = f"the process that read it {describe_exit(child.returncode)}"
    return Verdict(failure=Problem(message, "load it in Python by itself, to see the runtime's output"))

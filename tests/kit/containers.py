"""Runs what a deployment would put in a container as a process here, with only its paths and ports replaced."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from inferbus_cli.launch.data_dir import syncs_each_write
from inferbus_cli.launch.local_brokers import find_program
from kit.processes import INFERBUS, Process, free_port

ROOT = Path(__file__).parents[2]
CAN_SYNC = str(syncs_each_write(find_program("nats-server"))).lower()  # the images' NATS can, and Debian's cannot

_PATH = re.compile(r"(?<![\w/.:])/(?=(?:secrets|store|config|models|tls)\b)")
_LISTENERS = {"http": 8000, "grpc": 8001, "metrics": 8002}


def tool(name, *arguments, check=True, **variables):
    places = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/deploy/bin")])
    if not (program := shutil.which(name, path=places)):
        pytest.skip(f"{name} is missing; run scripts/install-servers")
    run = subprocess.run([program, *map(str, arguments)], env=os.environ | variables, capture_output=True, text=True)
    assert not (check and run.returncode), run.stderr
    return run


class Network:
    def __init__(self, folder):
        self.folder = folder
        self.ports = {port: free_port() for port in (4222, 6379, *_LISTENERS.values())}

    def volume(self, name):
        (path := self.folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return path


class Container:
    """It can open only what is mounted in it."""

    def __init__(self, network, name, command, variables, mounts):
        self.ports = network.ports | {8003: free_port()}  # every gateway and worker has that one
        self._root = network.folder / name
        for target, source in sorted(mounts.items()):
            (link := self._root / target.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(source)
        self._root.mkdir(exist_ok=True)
        self._variables = {f"INFERBUS_{each.upper()}_PORT": str(self.ports[port]) for each, port in _LISTENERS.items()}
        self._variables |= {name: self._local(value) for name, value in variables.items()}
        self._command = command

    def start(self):
        return Process(self._command_here(self._command), self._root / "log", **self._variables)

    def run(self, *command):
        words = self._command_here(command or self._command)
        return subprocess.run(words, env=os.environ | self._variables, capture_output=True, text=True, timeout=170)

    def _command_here(self, command):
        program, *words = map(self._local, command)
        match program:
            case "inferbus":
                return [*INFERBUS, *words]
            case "python":
                return [INFERBUS[0], *words]
            case "nats-server":
                return [find_program(program), *words, "--addr", "127.0.0.1", "--port", str(self.ports[4222])]
            case "redis-server":
                return [find_program(program), *words, "--bind", "127.0.0.1", "--port", str(self.ports[6379])]
        return [program, *words]

    def _local(self, text):
        text = re.sub(r"[\w-]*(?:nats|redis|gateway)(?=:(?:4222|6379|800\d)\b)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(r"(?:^|(?<=[: ]))(?:4222|6379|800[0-3])\b", lambda port: str(self.ports[int(port[0])]), text)
        return _PATH.sub(f"{self._root}/", text)

import contextlib
import os
import re
import socket
import subprocess
import sys
import time

import psutil

from inferbus.system.host import tethered
from inferbus_cli.launch.local_brokers import find_program
from inferbus_loadtest.members import free_ports

INFERBUS = [sys.executable, "-m", "inferbus_cli"]
PATIENCE_S = 90


def eventually(condition, patience_s=PATIENCE_S):
    """Give the first true value of `condition`. The patience is only there to end a broken test."""
    give_up_at = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still false after {patience_s} s"
        time.sleep(0.02)
    return value


def free_port():
    return free_ports(1)[0]


def is_listening(port, host="127.0.0.1"):
    with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _runs_with(process, words):
    with contextlib.suppress(psutil.NoSuchProcess):  # it may end between the two questions
        return is_running(process) and set(words) <= set(process.cmdline())
    return False


def inferbus(*arguments, **variables):
    """Run a command to its end."""
    command = [*INFERBUS, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=170)


class Process:
    def __init__(self, command, log_path, **variables):
        self._log_path = log_path
        with log_path.open("wb") as log:
            self.child = subprocess.Popen(
                tethered(list(map(str, command))),
                stdout=log,
                stderr=log,
                env=os.environ | variables,
            )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            ended = self.child.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return eventually(found)

    def descendants(self, *words):
        children = psutil.Process(self.child.pid).children(recursive=True)
        return [child for child in children if _runs_with(child, words)]

    def stop(self):
        self.child.terminate()
        try:
            return self.child.wait(PATIENCE_S)
        finally:
            self.child.kill()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.stop()
        if kind is not None:
            print(self.log)


class Nats(Process):
    """At its default limit of 1 MB a message."""

    def __init__(self, folder, port=None, host="127.0.0.1"):
        self.port = port or free_port()
        self.url = f"nats://{host}:{self.port}"
        options = ["--addr", host, "--port", self.port, "--jetstream", "--store_dir", folder]
        super().__init__([find_program("nats-server"), *options], folder / "nats.log")
        self.wait_for_log("Server is ready")


class Redis(Process):
    def __init__(self, folder, port=None, host="127.0.0.1"):
        self.port = port or free_port()
        self.url = f"redis://{host}:{self.port}"
        options = ["--bind", host, "--port", self.port, "--save", "", "--dir", folder, "--protected-mode", "no"]
        super().__init__([find_program("redis-server"), *options], folder / "redis.log")
        self.wait_for_log("Ready to accept")

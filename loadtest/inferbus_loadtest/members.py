"""The processes that a chaos run or a benchmark starts."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from inferbus.errors import SetupError
from inferbus.host import tethered
from inferbus_loadtest.chaos.cable import LOOPBACK, Cable

START_PATIENCE_S = 90


@dataclass(frozen=True)
class Programs:
    inferbus: Sequence[str]
    nats: str
    redis: str


@dataclass(eq=False)
class Member:
    name: str
    command: Sequence[str]
    ready_words: str
    log_file: Path
    port: int = 0
    variables: dict[str, str] = field(default_factory=dict)
    cables: list[Cable] = field(default_factory=list)  # those that a partition of it cuts
    child: "subprocess.Popen[bytes] | None" = None
    _log_start: int = 0

    def start(self) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("INFERBUS_")}
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            self.child = subprocess.Popen(
                tethered(self.command),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | self.variables,
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self.child is not None and self.child.poll() is None

    def family(self) -> list[psutil.Process]:
        """Itself, then its models' processes."""
        if self.child is None or not self.running:
            return []
        own = psutil.Process(self.child.pid)
        return [own, *own.children(recursive=True)]

    def signal(self, number: signal.Signals) -> None:
        if self.child is not None:
            self.child.send_signal(number)

    async def ended(self) -> None:
        while self.running:
            await asyncio.sleep(0.02)

    async def ready(self) -> None:
        for _ in range(START_PATIENCE_S * 20):
            log = self.log_file.read_bytes()[self._log_start :].decode(errors="replace")
            if self.ready_words in log:
                return
            if not self.running:
                break
            await asyncio.sleep(0.05)
        raise SetupError(f"{self.name} did not start:\n{log[-2000:]}")


def free_ports(count: int) -> list[int]:
    """From below the range that outgoing connections use, so that a port is still free when its process restarts."""
    ports: set[int] = set()
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port := 20000 + secrets.randbelow(12000))):
            ports.add(port)
    return list(ports)

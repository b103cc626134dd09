"""The processes that a chaos run or a benchmark starts."""

import asyncio
import contextlib
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil

from inferbus.system.errors import SetupError, quoted
from inferbus.system.host import tethered
from inferbus_loadtest import LOOPBACK
from inferbus_loadtest.usage import family_of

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
    stop_patience_s: float = 0  # for it to clean up after itself, before it is killed
    child: "subprocess.Popen[bytes] | None" = None
    _log_start: int = 0

    def start(self) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("INFERBUS_")}
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            self.child = subprocess.Popen(
                _tethered(self.command),
                stdin=DEVNULL,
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
        return family_of(self.child.pid) if self.child and self.running else []

    def signal(self, number: signal.Signals) -> None:
        if self.child is not None:
            self.child.send_signal(number)

    async def ended(self) -> None:
        while self.running:
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        family = self.family()
        if self.stop_patience_s:
            self.signal(signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.ended(), self.stop_patience_s)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        await self.ended()

    async def ready(self) -> None:
        for _ in range(START_PATIENCE_S * 20):
            log = self.log_file.read_bytes()[self._log_start :].decode(errors="replace")
            if self.ready_words in log:
                return
            if not self.running:
                break
            await asyncio.sleep(0.05)
        raise SetupError(f"{self.name} did not start:\n{log[-2000:]}")


async def output_of(command: Sequence[str]) -> str:
    """Runs a command to its end, which must be a good one."""
    child = await asyncio.create_subprocess_exec(*_tethered(command), stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
    try:
        output, errors = (each.decode(errors="replace") for each in await child.communicate())
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    if child.returncode:
        raise SetupError(f"{shlex.join(command)} failed:\n{(output + errors)[-2000:]}")
    return output


def _tethered(command: Sequence[str]) -> list[str]:
    if not shutil.which(command[0]):
        raise SetupError(f"cannot run {quoted(command[0])}; give the path of a program, or put it on PATH")
    return tethered(command)


def free_ports(count: int) -> list[int]:
    """From below the range that outgoing connections use, so that a port is still free when its process restarts."""
    ports: set[int] = set()
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port := 20000 + secrets.randbelow(12000))):
            ports.add(port)
    return list(ports)

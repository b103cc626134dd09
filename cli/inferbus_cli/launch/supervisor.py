"""Runs programs, restarts those that die, and stops them in order."""

import asyncio
import logging
import os
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from inferbus.system import tasks
from inferbus.system.errors import SetupError
from inferbus.system.host import describe_exit, tethered
from inferbus.system.processes import wait_for_exit
from inferbus_cli.launch.lifecycle import CANNOT_START

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.2
MAX_BACK_OFF_S = 30.0


@dataclass(frozen=True)
class Program:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] | None = None
    log_file: Path | None = None  # for a program whose output matters only if it fails
    new_input: Callable[[], socket.socket] | None = None  # called for each start
    descriptors: Sequence[int] = ()  # that it inherits
    new_variables: Callable[[], Mapping[str, str]] = dict  # called for each start, and added to its environment
    watch: "Callable[[subprocess.Popen[bytes]], Coroutine[None, None, None]] | None" = None  # runs while it does


class Supervisor:
    """A program that cannot start sets `stopping`, and leaving the supervisor then raises `SetupError`."""

    def __init__(self, stopping: asyncio.Event) -> None:
        self._failure = ""
        self._stopping = stopping

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._failure and kind is None:
            raise SetupError(self._failure)

    @asynccontextmanager
    async def running(self, programs: Sequence[Program], stop_patience_s: float) -> AsyncIterator[None]:
        keepers = [tasks.spawn(self._keep_running(program, stop_patience_s)) for program in programs]
        try:
            yield
        finally:
            await tasks.cancel(*keepers)

    async def _keep_running(self, program: Program, stop_patience_s: float) -> None:
        back_off_s = 0.0
        while True:
            started_at = time.monotonic()
            try:
                returncode = await _run(program, stop_patience_s)
                ending = f"{program.name} {describe_exit(returncode)}{_last_words(program)}"
            except OSError as error:
                returncode, ending = CANNOT_START, f"{program.name} cannot be started: {error}"
            if self._stopping.is_set():
                return
            if returncode == CANNOT_START and not back_off_s:  # only on its first run
                self._failure = ending
                self._stopping.set()
                return
            settled = time.monotonic() - started_at > MAX_BACK_OFF_S
            back_off_s = FIRST_BACK_OFF_S if settled or not back_off_s else min(back_off_s * 2, MAX_BACK_OFF_S)
            log.error("%s; starting it again", ending)
            await asyncio.sleep(back_off_s)


async def _run(program: Program, stop_patience_s: float) -> int:
    child = _start(program)
    watcher = tasks.spawn(program.watch(child)) if program.watch else None
    try:
        return await wait_for_exit(child)
    except asyncio.CancelledError:
        child.terminate()
        try:
            await asyncio.wait_for(wait_for_exit(child), stop_patience_s)
        except TimeoutError:
            log.warning("%s did not stop within %g s; killing it", program.name, stop_patience_s)
            child.kill()
            await wait_for_exit(child)
        raise
    finally:
        if watcher is not None:
            watcher.cancel()


def _start(program: Program) -> "subprocess.Popen[bytes]":
    with ExitStack() as stack:
        output = stack.enter_context(program.log_file.open("wb")) if program.log_file else None
        return subprocess.Popen(
            tethered(program.command),
            stdin=stack.enter_context(program.new_input()).fileno() if program.new_input else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=program.descriptors,
            env={**(program.environment or os.environ), **program.new_variables()},
            start_new_session=True,  # or Ctrl-C would stop the brokers under a gateway that is still draining
        )


def _last_words(program: Program) -> str:
    lines = program.log_file.read_text(errors="replace").splitlines()[-3:] if program.log_file else []
    return "".join(f"\n{line}" for line in lines)

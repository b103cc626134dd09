"""Runs programs, restarts those that die, and stops them in order."""

import asyncio
import logging
import os
import subprocess
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from inferbus import tasks
from inferbus.host import describe_exit, die_with_parent
from inferbus.processes import wait_for_exit
from inferbus_cli.lifecycle import CANNOT_START

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.2
MAX_BACK_OFF_S = 30.0


@dataclass(frozen=True)
class Program:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] | None = None
    log_file: Path | None = None  # for a program whose output matters only if it fails


class Supervisor:
    def __init__(self, stopping: asyncio.Event) -> None:
        self.failure = ""
        self._stopping = stopping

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
                self.failure = ending
                self._stopping.set()
                return
            settled = time.monotonic() - started_at > MAX_BACK_OFF_S
            back_off_s = FIRST_BACK_OFF_S if settled or not back_off_s else min(back_off_s * 2, MAX_BACK_OFF_S)
            log.error("%s; starting it again", ending)
            await asyncio.sleep(back_off_s)


async def _run(program: Program, stop_patience_s: float) -> int:
    child = _start(program)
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


def _start(program: Program) -> "subprocess.Popen[bytes]":
    output = program.log_file.open("wb") if program.log_file else None
    try:
        return subprocess.Popen(
            program.command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=program.environment,
            start_new_session=True,  # or Ctrl-C would stop the brokers under a gateway that is still draining
            preexec_fn=partial(die_with_parent, os.getpid()),
        )
    finally:
        if output is not None:
            output.close()


def _last_words(program: Program) -> str:
    lines = program.log_file.read_text(errors="replace").splitlines()[-3:] if program.log_file else []
    return "".join(f"\n{line}" for line in lines)

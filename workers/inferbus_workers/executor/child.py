"""A process that runs models' code. It and whatever it starts end with the worker, however that ends."""

import asyncio
import contextlib
import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inferbus.system import logs
from inferbus.system.errors import LoadError
from inferbus.system.host import describe_exit
from inferbus.system.processes import Fuse, wait_for_exit
from inferbus.system.tasks import spawn
from inferbus_workers.environments.interpreter import Interpreter

MAX_LINE_CHARS = 16384  # a longer line becomes several
LAST_LINES_S = 1.0
_BURST_S = 0.02  # of this thread's CPU time, after which it rests
_REST_S = 0.08

_log = logging.getLogger(logs.OUTPUT_LOGGER)
_log.setLevel(logging.INFO)


class Child:
    def __init__(
        self, interpreter: Interpreter, module: str, name: str, fds: list[int], on_exit: Callable[[str], None]
    ) -> None:
        """`on_exit` is told how it ended."""
        self._output = _Output(name)
        self._killed_for = ""
        # -P keeps the working directory off the import path. The name is there for `ps`.
        command = interpreter.command("-P", "-m", module, name, str(os.getpid()), *map(str, fds))
        try:
            self._popen = self._output.launch(
                command, interpreter.variables, fds, stdin=subprocess.DEVNULL, process_group=0
            )
            fuse = Fuse(self._popen.pid)
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot start a process: {error}") from None
        self.pid = self._popen.pid
        self.watcher = spawn(self._watch(fuse, on_exit))

    def kill(self, why: str = "") -> None:
        self._killed_for = self._killed_for or why
        with contextlib.suppress(ProcessLookupError):
            self._popen.kill()

    async def _watch(self, fuse: Fuse, on_exit: Callable[[str], None]) -> None:
        ending = describe_exit(await wait_for_exit(self._popen))
        fuse.close()
        on_exit(self._killed_for or ending)
        await self._output.finish()


class _Output:
    """Logs what the process prints, line by line, so that none of it can pass for a record of the server's."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._relayed = asyncio.Event()

    def launch(
        self, command: Sequence[str], variables: Mapping[str, str], fds: Sequence[int], **options: Any
    ) -> "subprocess.Popen[bytes]":
        if logs.choices.raw_model_output:
            self._relayed.set()
            return subprocess.Popen(command, env=variables, pass_fds=fds, **options)
        reading, writing = os.pipe()
        log_fd = os.dup(2)  # the process writes its own records, and those go straight to the log
        threading.Thread(target=self._relay, args=(reading, asyncio.get_running_loop()), daemon=True).start()
        try:
            variables = {**variables, logs.STREAM_VARIABLE: str(log_fd)}
            return subprocess.Popen(
                command, env=variables, pass_fds=[*fds, log_fd], stdout=writing, stderr=writing, **options
            )
        finally:
            os.close(writing)
            os.close(log_fd)

    async def finish(self) -> None:
        """Wait for an ended process's last lines. A program that it left behind may hold the pipe open."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._relayed.wait(), LAST_LINES_S)

    def _relay(self, reading: int, loop: asyncio.AbstractEventLoop) -> None:
        rested_at = time.thread_time()
        with open(reading, encoding="utf-8", errors="backslashreplace") as pipe:
            while line := pipe.readline(MAX_LINE_CHARS):
                if line := line.rstrip():
                    _log.info("%s: %s", self._name, line)
                if time.thread_time() - rested_at > _BURST_S:  # a model that floods is slowed, and its worker is not
                    time.sleep(_REST_S)
                    rested_at = time.thread_time()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._relayed.set)

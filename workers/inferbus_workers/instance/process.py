"""Starts, watches and ends one instance process."""

import asyncio
import contextlib
import dataclasses
import fcntl
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from typing import Any

from inferbus.errors import LoadError, quoted
from inferbus.host import describe_exit
from inferbus.processes import wait_for_exit
from inferbus.tasks import spawn
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.environments.choice import interpreter_for
from inferbus_workers.environments.interpreter import Interpreter
from inferbus_workers.instance.frames import Stop
from inferbus_workers.instance.lane import Lane
from inferbus_workers.instance.output import Output
from inferbus_workers.instance.variables import variables_for

FINALIZE_S = 10
_LAST_WORDS_S = 0.5  # for a process that has closed its lines to show how it ended


NewLane = Callable[[socket.socket, Callable[[], None]], Lane]


class InstanceProcess:
    def __init__(self, spec: ModelSpec, new_lane: NewLane, on_exit: Callable[["InstanceProcess", str], None]) -> None:
        self.spec = spec
        self.lanes: list[Lane] = []
        self._new_lane = new_lane
        self._on_exit = on_exit
        self._killed_for = ""
        self._output = Output(spec.instance_name)
        self._child: subprocess.Popen[bytes] | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def open(self) -> dict[str, Any]:
        """Start the process and read the model's files. Gives the config as the backend completes it."""
        interpreter = await interpreter_for(self.spec, variables_for(self.spec))
        loop = asyncio.get_running_loop()
        lines = [(socket.socketpair(), socket.socketpair(type=socket.SOCK_SEQPACKET)) for _ in range(self.spec.lanes)]
        theirs = [pair[1] for line in lines for pair in line]
        try:
            for (frames, _), (fds, _) in lines:
                fds.setblocking(False)
                self.lanes.append(lane := self._new_lane(fds, self._kill_soon))
                await loop.create_unix_connection(lambda lane=lane: lane, sock=frames)  # type: ignore[misc]
            self._launch(interpreter, [end.fileno() for end in theirs])
        finally:
            for end in theirs:
                end.close()
        config: dict[str, Any] = await self.lanes[0].load(dataclasses.asdict(self.spec))
        return config

    async def start(self, config: dict[str, Any]) -> None:
        await self.lanes[0].load(config)

    async def stop(self, patience_s: float) -> None:
        if self._watcher is None:
            self._end("it was never started")
            return
        for lane in self.lanes:
            lane.send(Stop())
        await asyncio.wait([self._watcher], timeout=patience_s)
        self._kill()
        await asyncio.wait([self._watcher])

    def kill(self, why: str) -> None:
        self._killed_for = why
        self._kill()

    def _launch(self, interpreter: Interpreter, fds: list[int]) -> None:
        # -P keeps the working directory off the import path. The model's name is there for `ps`.
        command = interpreter.command("-P", "-m", "inferbus_workers.instance.main", self.spec.instance_name)
        try:
            self._child = self._output.launch(
                [*command, str(os.getpid()), *map(str, fds)],
                interpreter.variables,
                fds,
                stdin=subprocess.DEVNULL,
                process_group=0,
            )
            fuse = _fuse_for(self._child.pid)
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot start a process: {error}") from None
        self._watcher = spawn(self._watch(self._child, fuse))

    async def _watch(self, child: "subprocess.Popen[bytes]", fuse: tuple[int, int]) -> None:
        ending = describe_exit(await wait_for_exit(child))
        for end in fuse:
            os.close(end)
        ending = self._killed_for or ending
        self._end(f"the process of model {quoted(self.spec.name)} {ending}; see the server's log")
        await self._output.finish()

    def _end(self, reason: str) -> None:
        self._on_exit(self, reason)
        for lane in self.lanes:
            lane.end(reason)

    def _kill_soon(self) -> None:
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._kill)

    def _kill(self) -> None:
        if self._child is not None:
            with contextlib.suppress(ProcessLookupError):
                self._child.kill()


def _fuse_for(group: int) -> tuple[int, int]:
    """A pipe whose closing kills a process group. The kernel sends the signal, so it works after a SIGKILL too."""
    ends = os.pipe()
    for end in ends:  # whichever closes first sets off the other
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends

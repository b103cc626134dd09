"""The worker's end of the line to one instance, which runs one batch at a time."""

import asyncio
import contextlib
import json
import logging
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from inferbus.errors import Code, InferError, LoadError
from inferbus.memory.pool import Pool
from inferbus.memory.segments import Segment
from inferbus.messages import Compute
from inferbus.tensors import Tensor
from inferbus_workers.instance.frames import Kind, Outcome, Task, pack_frame, read_tensor, split_frames, tensor_fields

log = logging.getLogger(__name__)


class Lane(asyncio.Protocol):
    def __init__(self, pool: Pool, fd_socket: socket.socket, on_lost: Callable[[], None]) -> None:
        self.on_idle: Callable[[Lane], None] = lambda _lane: None
        self._pool = pool
        self._fd_socket = fd_socket
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._answer: asyncio.Future[Any] | None = None
        self._tasks: Sequence[Task] = ()
        self._inputs: list[Segment] = []  # held until the instance has done with them
        self._on_done: Callable[[Outcome], None] | None = None

    async def ask(self, kind: Kind, argument: object) -> Any:
        """Take one step of loading. Raises `LoadError`."""
        self._answer = self._loop.create_future()
        self.send(kind, json.dumps(argument))
        return json.loads(await self._answer)

    def execute(self, tasks: Sequence[Task], on_done: Callable[[Outcome], None]) -> None:
        self._tasks, self._on_done = tasks, on_done
        pool, segments = self._pool, self._inputs
        try:
            entries = [
                (
                    [tensor_fields(t, pool, segments) for t in task.inputs],
                    task.outputs,
                    task.rows,
                    task.id,
                    task.parameters,
                )
                for task in tasks
            ]
            self.send(Kind.EXECUTE, entries, segments=segments)
        except InferError as error:
            self._loop.call_soon(self._finish, Outcome(failure=error))

    def cancel(self, task: Task) -> None:
        self.send(Kind.CANCEL, self._tasks.index(task))

    def send(self, *frame: object, segments: Sequence[Segment] = ()) -> None:
        if self._transport is not None and not self._transport.is_closing():
            try:
                self._transport.write(pack_frame(frame, segments, self._fd_socket))
            except OSError as error:
                self._break(error)

    def end(self, reason: str) -> None:
        """The process has gone; fail whatever was waiting for it."""
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.abort()
        self._fd_socket.close()
        if self._answer is not None and not self._answer.done():
            self._answer.set_exception(LoadError(reason))
        self._finish(Outcome(failure=InferError(Code.INTERNAL, reason), crashed=True))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        try:
            for (kind, *fields), fds in split_frames(self._buffer, self._fd_socket):
                if kind == Kind.RESULTS:
                    self._receive_results(fds, *fields)
                elif self._answer is not None and not self._answer.done():
                    if kind == Kind.DONE:
                        self._answer.set_result(fields[0])
                    else:
                        self._answer.set_exception(LoadError(fields[0]))
        except OSError as error:
            self._break(error)

    def _receive_results(
        self, fds: list[int], failure: Any, results: Any, compute: Any, first_lease: int, retained: Sequence[int]
    ) -> None:
        for index in retained:
            self._inputs[index].spoil()
        segments = [Segment(fd, None, partial(self._release, fd, number)) for number, fd in enumerate(fds, first_lease)]
        outcome = Outcome(compute=Compute(*compute), failure=failure and _error(failure))
        for error, tensors in results:
            outputs: list[Tensor] = [read_tensor(fields, segments.__getitem__) for fields in tensors]
            outcome.results.append(_error(error) if error else outputs)
        self._finish(outcome)

    def _finish(self, outcome: Outcome) -> None:
        on_done, self._on_done = self._on_done, None
        self._tasks, self._inputs = (), []
        if on_done is not None:
            if not outcome.crashed:
                self.on_idle(self)
            on_done(outcome)

    def _release(self, fd: int, number: int, reusable: bool) -> None:
        os.close(fd)
        with contextlib.suppress(RuntimeError):  # a lease may end at any moment, even after the loop has closed
            self._loop.call_soon_threadsafe(self.send, Kind.RELEASE, number, reusable)

    def _break(self, error: OSError) -> None:
        log.error("the line to a model's process failed: %s", error)
        if self._transport is not None:
            self._transport.abort()


def _error(fields: tuple[int, str]) -> InferError:
    return InferError(Code(fields[0]), fields[1])

"""Runs conversions that would stall the event loop in child processes. A thread is no help, since parsers hold the GIL.

There is a process for each class of size, started when it is first needed. So a small conversion never waits for a huge
one, and only one huge one fills memory at a time. Within a class, clients take turns.
"""

import asyncio
import contextlib
import gc
import math
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakValueDictionary

from inferbus.protocol.segments import Shared, view_of
from inferbus.system.errors import Code, InferError
from inferbus.system.mappings import LARGE_BYTES, new_mapping

T = TypeVar("T")

IDLE_S = 300  # then a process ends, and its memory is free again

_CLASS_BYTES = (2**21, 2**25, math.inf)


class Offload:
    def __init__(self) -> None:
        self._children = {most_bytes: _Child() for most_bytes in _CLASS_BYTES}

    async def run(self, client: str, size: int, function: Callable[..., T], *arguments: object) -> T:
        """`function` must be importable. It gets every buffer as bytes, and its `InferError` is raised here.

        Huge bytes in its result come as memoryviews, whose memory is not freed on the event loop.
        """
        child = next(child for most_bytes, child in self._children.items() if size <= most_bytes)
        return cast(T, await child.run(client, (function, arguments)))

    def close(self) -> None:
        for child in self._children.values():
            child.close()


class _Child:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "offload")  # it alone starts the process and talks to it
        self._turns = WeakValueDictionary[str, asyncio.Lock]()
        self._running: tuple[subprocess.Popen[bytes], _Channel] | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def run(self, client: str, job: object) -> object:
        loop = asyncio.get_running_loop()
        async with self._turns.setdefault(client, asyncio.Lock()):
            try:
                return await loop.run_in_executor(self._thread, self._ask, job)
            finally:
                if self._idle is not None:
                    self._idle.cancel()
                self._idle = loop.call_later(IDLE_S, self._thread.submit, self._stop)

    def close(self) -> None:
        if self._idle is not None:
            self._idle.cancel()
        if running := self._running:
            running[0].kill()
            self._thread.submit(self._stop)
        self._thread.shutdown(wait=False)

    def _ask(self, job: object) -> object:
        if self._running is not None and self._running[0].poll() is not None:
            self._stop()
        try:
            _, channel = self._running = self._running or _start()
            channel.send(job)
            result, failure = channel.receive_result()
        except (OSError, EOFError, MemoryError, pickle.UnpicklingError):
            self._stop()
            problem = "the process that converts large requests and responses failed, perhaps for lack of memory"
            raise InferError(Code.UNAVAILABLE, f"{problem}; retry, or use binary tensors") from None
        if failure is not None:
            raise InferError(*failure) if isinstance(failure, tuple) else RuntimeError(failure)
        return result

    def _stop(self) -> None:
        if self._running is not None:
            (process, channel), self._running = self._running, None
            channel.socket.close()
            process.kill()
            process.wait()


def _start() -> "tuple[subprocess.Popen[bytes], _Channel]":
    ours, theirs = socket.socketpair()
    with theirs:
        return subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=theirs.fileno()), _Channel(ours)


def _as_bytes(data: memoryview | Shared) -> tuple[type[bytes], tuple[pickle.PickleBuffer]]:
    return bytes, (pickle.PickleBuffer(memoryview(view_of(data)).toreadonly()),)


class _Pickler(pickle.Pickler):
    dispatch_table: ClassVar[Any] = {memoryview: _as_bytes, Shared: _as_bytes}  # type: ignore[misc]


class _ResultPickler(_Pickler):
    """Leaves out huge bytes, which are to follow the pickle."""

    huge: list[bytes]

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not bytes or len(value) < LARGE_BYTES:
            return None
        self.huge.append(value)
        return len(value)


class _ResultUnpickler(pickle.Unpickler):
    huge: list[memoryview]

    def persistent_load(self, length: int) -> memoryview:
        self.huge.append(memoryview(new_mapping(-1, length, private=True)))
        return self.huge[-1]


class _Channel:
    """A socket as pickle's file. Pickle hands it large buffers uncopied, so they move while the GIL is released."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.write = connected.sendall

    def send(self, value: object) -> None:
        _Pickler(self, protocol=5).dump(value)

    def receive(self) -> Any:
        return pickle.load(self)

    def send_result(self, value: object) -> None:
        pickler = _ResultPickler(self, protocol=5)
        pickler.huge = []
        pickler.dump(value)
        for data in pickler.huge:
            self.write(data)

    def receive_result(self) -> Any:
        unpickler = _ResultUnpickler(self)
        unpickler.huge = []
        value = unpickler.load()
        for view in unpickler.huge:
            self.readinto(view)
        return value

    def readinto(self, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer):
            if not (count := self.socket.recv_into(buffer[done:], 0, socket.MSG_WAITALL)):
                raise EOFError
            done += count
        return done

    def read(self, size: int) -> bytes:
        self.readinto(memoryview(data := bytearray(size)))
        return bytes(data)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("protocol 5 has no lines")


def _outcome(function: Callable[..., object], arguments: tuple[object, ...]) -> tuple[object, object]:
    try:
        return function(*arguments), None
    except InferError as error:
        return None, (error.code, error.message)
    except Exception:
        return None, traceback.format_exc()


def _serve() -> None:
    """Until the parent's end of the socket closes. A signal to the whole group must not cut a drain short."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):  # if memory runs out, the kernel ends this process and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    channel = _Channel(socket.socket(fileno=sys.stdin.fileno()))
    gc.disable()  # it would walk a document's millions of lists again and again
    with contextlib.suppress(EOFError, OSError):
        while True:
            channel.send_result(_outcome(*channel.receive()))
            gc.collect()
            gc.freeze()


if __name__ == "__main__":
    _serve()

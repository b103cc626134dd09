"""Writes large responses a step at a time. TLS would encrypt all that it is given at once, and keep a copy."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

from inferbus.protocol.tensors import Buffer
from inferbus_gateway.core.context import STEP_BYTES


class WriteQueue:
    def __init__(self, transport: asyncio.Transport, on_empty: Callable[[], None]) -> None:
        self.size = 0
        self._transport = transport
        self._on_empty: Callable[[], None] | None = on_empty
        self._parts: deque[memoryview] = deque()
        self._paused = self._is_due = False

    def add(self, parts: Iterable[Buffer]) -> None:
        for part in parts:
            self._parts.append(memoryview(part))
            self.size += len(part)
        self._write_soon()

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._write_soon()

    def close(self) -> None:
        """Or a cycle would keep the connection and its tensors until the next collection."""
        self._parts.clear()
        self.size, self._on_empty = 0, None

    def _write_soon(self) -> None:
        if self.size and not (self._paused or self._is_due):
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._write)

    def _write(self) -> None:
        self._is_due = False
        if self._on_empty is None or self._transport.is_closing():
            return
        step, room = [], STEP_BYTES
        while self._parts and room:
            part = self._parts.popleft()
            if len(part) > room:
                self._parts.appendleft(part[room:])
            step.append(part[:room])
            room -= len(step[-1])
        self.size -= STEP_BYTES - room
        self._transport.writelines(step)
        if self.size:
            self._write_soon()
        else:
            self._parts.clear()
            self._on_empty()

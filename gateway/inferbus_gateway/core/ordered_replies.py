"""Passes a call's replies on in order, although some are too much work for one turn of the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Protocol

from inferbus.protocol.messages import Reply
from inferbus.system.tasks import spawn
from inferbus_gateway.access.tenancy import Handle, OnReply


class ReplySink(Protocol):
    def is_quick(self, reply: Reply) -> bool: ...

    def quickly(self, reply: Reply) -> None: ...

    async def slowly(self, reply: Reply) -> None: ...


class OrderedReplies:
    """It stands for its call, which it holds while replies wait, so that a fast model cannot pile them up."""

    __slots__ = ("_call", "_held", "_sink", "_task", "_waiting")

    def __init__(self, sink: ReplySink, start: Callable[[OnReply], Handle]) -> None:
        """Starts the call."""
        self._sink = sink
        self._waiting: deque[Reply] | None = None
        self._task: asyncio.Task[None] | None = None
        self._held = False
        self._call: Handle | None = None  # a reply may come before `start` returns
        self._call = start(self._receive)

    def _receive(self, reply: Reply) -> None:
        if reply.final:
            self._call = None
        if self._waiting is not None:
            self._waiting.append(reply)
        elif self._sink.is_quick(reply):
            self._sink.quickly(reply)
        else:
            self._waiting = deque([reply])
            self._task = spawn(self._pass_on(self._waiting))
            self.hold(self._held)

    def cancel(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            call.cancel()
        if self._task is not None and self._waiting is not None:
            self._waiting.clear()
            self._task.cancel()

    def hold(self, held: bool) -> None:
        self._held = held
        if self._call is not None:
            self._call.hold(held or self._waiting is not None)

    async def _pass_on(self, waiting: deque[Reply]) -> None:
        while waiting:
            if self._sink.is_quick(reply := waiting.popleft()):
                self._sink.quickly(reply)
                await asyncio.sleep(0)
            else:
                await self._sink.slowly(reply)
        self._waiting = self._task = None
        self.hold(self._held)

"""Passes a call's replies on in order, although some are too much work for one turn of the event loop."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from inferbus.protocol.messages import Reply
from inferbus.system.tasks import spawn
from inferbus_gateway.access.tenancy import Handle


class OrderedReplies:
    """It stands for its call, which it holds while replies wait, so that a fast model cannot pile them up."""

    __slots__ = ("_held", "_is_quick", "_quickly", "_slowly", "_task", "_waiting", "call")

    def __init__(
        self,
        is_quick: Callable[[Reply], bool],
        quickly: Callable[[Reply], None],
        slowly: Callable[[Reply], Awaitable[None]],
    ) -> None:
        self.call: Handle | None = None
        self._is_quick, self._quickly, self._slowly = is_quick, quickly, slowly
        self._waiting: deque[Reply] | None = None
        self._task: asyncio.Task[None] | None = None
        self._held = False

    def receive(self, reply: Reply) -> None:
        if reply.final:
            self.call = None
        if self._waiting is not None:
            self._waiting.append(reply)
        elif self._is_quick(reply):
            self._quickly(reply)
        else:
            self._waiting = deque([reply])
            self._task = spawn(self._pass_on(self._waiting))
            self.hold(self._held)

    def cancel(self) -> None:
        call, self.call = self.call, None
        if call is not None:
            call.cancel()
        if self._task is not None and self._waiting is not None:
            self._waiting.clear()
            self._task.cancel()

    def hold(self, held: bool) -> None:
        self._held = held
        if self.call is not None:
            self.call.hold(held or self._waiting is not None)

    async def _pass_on(self, waiting: deque[Reply]) -> None:
        while waiting:
            if self._is_quick(reply := waiting.popleft()):
                self._quickly(reply)
                await asyncio.sleep(0)
            else:
                await self._slowly(reply)
        self._waiting = self._task = None
        self.hold(self._held)

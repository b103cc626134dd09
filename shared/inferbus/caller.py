"""The one way to call a model. The gateway, ensembles and the public clients all go through it."""

import asyncio
import logging
from collections.abc import Callable

from inferbus.bus.base import Bus, needs_fetching
from inferbus.errors import Code, InferError, quoted
from inferbus.messages import Reply, Request
from inferbus.tasks import spawn

log = logging.getLogger(__name__)


class Call:
    """A request on its way. Unless it is cancelled, `on_done` gets one reply, and never before the call is made."""

    __slots__ = ("_bus", "_deadline", "_fetch_outputs", "_fetching", "_on_done", "_ticket")

    def __init__(
        self, bus: Bus, request: Request, on_done: Callable[[Reply], None], *, fetch_outputs: bool = True
    ) -> None:
        """With `fetch_outputs` off, large outputs may come as handles, to be passed on untouched."""
        self._bus = bus
        self._on_done: Callable[[Reply], None] | None = on_done
        self._fetch_outputs = fetch_outputs
        self._fetching: asyncio.Task[None] | None = None
        self._ticket = bus.submit(request, self._replied)
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(request.timeout_s, self._expire, request.model, request.timeout_s)

    def cancel(self) -> None:
        if self._on_done is not None:
            self._on_done = None
            self._deadline.cancel()
            self._withdraw()

    def _withdraw(self) -> None:
        self._ticket.cancel()
        if self._fetching is not None:
            self._fetching.cancel()

    def _replied(self, reply: Reply) -> None:
        if self._fetch_outputs and needs_fetching(reply.outputs):
            self._fetching = spawn(self._fetch(reply))
        else:
            self._finish(reply)

    async def _fetch(self, reply: Reply) -> None:
        try:
            reply.outputs = await self._bus.fetch(reply.outputs)
        except InferError as error:
            reply = Reply.failure(error)
        self._finish(reply)

    def _expire(self, model: str, timeout_s: float) -> None:
        self._withdraw()
        message = f"model {quoted(model)} did not answer within {timeout_s:g} s; allow more time, or add workers"
        self._finish(Reply.failure(InferError(Code.DEADLINE_EXCEEDED, message)))

    def _finish(self, reply: Reply) -> None:
        on_done, self._on_done = self._on_done, None
        if on_done is not None:
            self._deadline.cancel()
            try:
                on_done(reply)
            except Exception:  # the replies that travel with this one must still arrive
                log.exception("handling a reply failed")


async def call(bus: Bus, request: Request) -> Reply:
    """Make a call and wait for it. Cancelling the waiter cancels the call."""
    future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
    pending = Call(bus, request, lambda reply: None if future.done() else future.set_result(reply))
    try:
        return await future
    finally:
        pending.cancel()

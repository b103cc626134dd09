"""The one way to call a model. The gateway, ensembles and the public clients all go through it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

from inferbus.bus.base import Bus
from inferbus.errors import Code, InferError, quoted
from inferbus.messages import Reply, Request
from inferbus.tasks import spawn
from inferbus.tensors import has_handles

log = logging.getLogger(__name__)

# A timer for each call would cost more than the call. Deadlines are rounded up to a tick, and share its timer.
FINE_TICK_S = 0.01
COARSE_TICK_S = 1.0
COARSE_FROM_S = 30


class Caller:
    def __init__(self, bus: Bus, fetch_outputs: bool = True) -> None:
        """With `fetch_outputs` off, large outputs may come as handles, to be passed on untouched."""
        self.bus = bus
        self.fetch_outputs = fetch_outputs
        self._by_deadline: dict[float, set[Call]] = {}

    def call(self, request: Request, on_done: Callable[[Reply], None]) -> "Call":
        """Unless the call is cancelled, `on_done` gets replies until a final one, and never from within this."""
        return Call(self, request, on_done)

    def calls_due_in(self, timeout_s: float) -> "set[Call]":
        tick_s = COARSE_TICK_S if timeout_s >= COARSE_FROM_S else FINE_TICK_S
        deadline = ((time.monotonic() + timeout_s) // tick_s + 1) * tick_s
        peers = self._by_deadline.get(deadline)
        if peers is None:
            peers = self._by_deadline[deadline] = set()
            asyncio.get_running_loop().call_later(deadline - time.monotonic(), self._expire, deadline)
        return peers

    async def wait_for(self, request: Request) -> Reply:
        """Cancelling the waiter cancels the call."""
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        call = self.call(request, lambda reply: None if future.done() else future.set_result(reply))
        try:
            return await future
        finally:
            call.cancel()

    def unanswered(self) -> "list[Call]":
        return [call for calls in self._by_deadline.values() for call in calls]

    def _expire(self, deadline: float) -> None:
        for call in list(self._by_deadline.pop(deadline)):
            call.expire()


class Call:
    __slots__ = ("_caller", "_fetching", "_model", "_on_done", "_peers", "_ticket", "_timeout_s", "_unfetched")

    def __init__(self, caller: Caller, request: Request, on_done: Callable[[Reply], None]) -> None:
        self._caller = caller
        self._model = request.model
        self._timeout_s = request.timeout_s
        self._on_done: Callable[[Reply], None] | None = on_done
        self._peers = caller.calls_due_in(request.timeout_s)
        self._unfetched: deque[Reply] | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._ticket = caller.bus.submit(request, self._receive)
        self._peers.add(self)

    def cancel(self) -> None:
        if self._on_done is not None:
            self._on_done = None
            self._peers.remove(self)
            self._withdraw()

    def abort(self, error: InferError) -> None:
        self._withdraw()
        self._pass_on(Reply.failure(error))

    def expire(self) -> None:
        problem = f"model {quoted(self._model)} did not answer within {self._timeout_s:g} s"
        self.abort(InferError(Code.DEADLINE_EXCEEDED, f"{problem}; allow more time, or add workers"))

    def _withdraw(self) -> None:
        self._ticket.cancel()
        if self._fetching is not None:
            self._fetching.cancel()

    def _receive(self, reply: Reply) -> None:
        if self._unfetched is not None:
            self._unfetched.append(reply)
        elif self._caller.fetch_outputs and has_handles(reply.outputs):
            self._unfetched = deque([reply])
            self._fetching = spawn(self._fetch_in_order(self._unfetched))
        else:
            self._pass_on(reply)

    def _pass_on(self, reply: Reply) -> None:
        if (on_done := self._on_done) is None:
            return
        self._peers.remove(self)
        if reply.final:
            self._on_done = None
        else:
            self._peers = self._caller.calls_due_in(self._timeout_s)
            self._peers.add(self)
        try:
            on_done(reply)
        except Exception:  # the replies that travel with this one must still arrive
            log.exception("handling a reply failed")

    async def _fetch_in_order(self, replies: deque[Reply]) -> None:
        while replies:
            reply = replies.popleft()
            try:
                reply.outputs = await self._caller.bus.fetch(reply.outputs)
            except InferError as error:
                self.abort(error)
                return
            self._pass_on(reply)
        self._unfetched = self._fetching = None

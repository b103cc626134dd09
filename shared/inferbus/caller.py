"""The one way to call a model. The gateway, ensembles and the public clients all go through it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

import msgspec

from inferbus.bus.base import Bus, timed_out
from inferbus.protocol import flow
from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import Reply, Request, sequence_of
from inferbus.protocol.tensors import has_handles
from inferbus.system.errors import Code, InferError
from inferbus.system.tasks import spawn

log = logging.getLogger(__name__)

# A timer for each call would cost more than the call. Deadlines are rounded up to a tick, and share its timer.
FINE_TICK_S = 0.01
COARSE_TICK_S = 1.0
COARSE_FROM_S = 30

OnEnd = Callable[[bool], None]  # told whether the model answered, or the caller gave up


class Caller:
    def __init__(self, bus: Bus, fetch_outputs: bool = True) -> None:
        """With `fetch_outputs` off, large outputs may come as handles, to be passed on untouched."""
        self.bus = bus
        self.fetch_outputs = fetch_outputs
        self.fetches = fetch_outputs and bus.sends_handles
        self._by_deadline: dict[float, set[Call]] = {}

    def call(self, request: Request, on_done: Callable[[Reply], None], on_end: OnEnd | None = None) -> "Call":
        """Unless the call is cancelled, `on_done` gets replies until a final one, and never from within this."""
        return Call(self, request, on_done, on_end)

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
    __slots__ = (
        "_caller",
        "_fetching",
        "_granted",
        "_held",
        "_inputs",
        "_on_done",
        "_on_end",
        "_peers",
        "_received",
        "_request",
        "_ticket",
        "_unfetched",
    )

    def __init__(
        self, caller: Caller, request: Request, on_done: Callable[[Reply], None], on_end: OnEnd | None
    ) -> None:
        self._caller = caller
        self._request = request
        self._inputs = request.inputs  # a worker in this process may reshape the request's
        self._on_done: Callable[[Reply], None] | None = on_done
        self._on_end = on_end
        self._peers = caller.calls_due_in(request.timeout_s)
        self._unfetched: deque[Reply] | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._received = self._granted = 0
        self._held = False
        self._ticket = caller.bus.submit(request, self._receive if caller.fetches else self._pass_on)
        self._peers.add(self)

    def cancel(self) -> None:
        if self._on_done is not None:
            self._peers.remove(self)
            self._on_done = None
            if self._on_end is not None:
                self._on_end(bool(self._received))
            self._withdraw()

    def hold(self, held: bool) -> None:
        """While a stream is held, its model gets no credit but that of `grant`, and soon waits."""
        self._held = held
        if not held:
            self.grant(self._received)

    def grant(self, taken: int) -> None:
        """`taken` is the cost of all the responses that the reader has done with."""
        if taken - self._granted >= flow.GRANT_EVERY and self._on_done is not None:
            self._granted = taken
            self._ticket.grant(taken)

    def abort(self, error: InferError) -> None:
        self._withdraw()
        self._pass_on(Reply.failure(error))

    def expire(self) -> None:
        self.abort(timed_out(self._request))

    def _withdraw(self) -> None:
        self._ticket.cancel()
        if self._fetching is not None:
            self._fetching.cancel()
        self._unfetched = self._fetching = None

    def _receive(self, reply: Reply) -> None:
        if self._unfetched is not None:
            self._unfetched.append(reply)
        elif self._caller.fetches and has_handles(reply.outputs):
            self._unfetched = deque([reply])
            self._fetching = spawn(self._fetch_in_order(self._unfetched))
        else:
            self._pass_on(reply)

    def _pass_on(self, reply: Reply) -> None:
        if (on_done := self._on_done) is None:
            return
        if (error := reply.error) is not None and error.code is Code.ABORTED:
            if self._send_again():
                return
            if self._caller.fetch_outputs:  # an ensemble leaves it to its own caller
                reply.error = InferError(Code.UNAVAILABLE, error.message)
        self._peers.remove(self)
        if reply.final:
            self._on_done = None
            if self._on_end is not None:
                self._on_end(error is None or error.code is not Code.DEADLINE_EXCEEDED)
        else:
            self._received += flow.cost_of(reply.outputs)
            self._peers = self._caller.calls_due_in(self._request.timeout_s)
            self._peers.add(self)
        try:
            on_done(reply)
        except Exception:  # the replies that travel with this one must still arrive
            log.exception("handling a reply failed")
        if not (reply.final or self._held):
            self.grant(self._received)

    def _send_again(self) -> bool:
        """Once, and only with inputs that are at hand: a handle may be the very thing that was lost."""
        request = self._request
        if request.repeated or request.streamed or sequence_of(request) is not None or has_handles(self._inputs):
            return False
        self._request = msgspec.structs.replace(request, inputs=self._inputs, repeated=True)
        try:
            self._ticket = self._caller.bus.submit(self._request, self._receive)
        except InferError:
            return False
        return True

    async def _fetch_in_order(self, replies: deque[Reply]) -> None:
        while replies:
            reply = replies.popleft()
            try:
                reply.outputs = await self._caller.bus.fetch(reply.outputs, tenant_in(self._request.parameters))
            except InferError as error:
                self.abort(error)
                return
            self._pass_on(reply)
        self._unfetched = self._fetching = None

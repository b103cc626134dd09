"""What a worker remembers of the requests that it holds."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from inferbus.bus.base import Delivery, Holdings, timed_out
from inferbus.bus.nats import jetstream, subjects
from inferbus.bus.nats.replier import Replier
from inferbus.bus.nats_users import sent_by
from inferbus.protocol.messages import Reply, Request, sequence_of
from inferbus.system.errors import InferError

DEADLINE_MARGIN_S = 1


class Holder(Protocol):
    replier: Replier

    def claim(self, subject: str, on_lost: Callable[[], None]) -> Callable[[], None]: ...

    def release(self, held: "HeldMessage") -> None: ...


class HeldMessage:
    """A message with requests that are not all answered."""

    __slots__ = (
        "ack_subject",
        "deliveries",
        "generation",
        "holdings",
        "producer",
        "queued_ns",
        "sender",
        "streams",
        "ticks",
        "verdict",
    )

    def __init__(self, ack_subject: str, generation: int, holdings: Holdings) -> None:
        self.ack_subject = ack_subject  # none if it came by way of no queue
        self.generation = generation
        self.holdings = holdings
        self.sender = self.producer = ""
        self.queued_ns = 0
        self.ticks = 0
        self.streams: tuple[tuple[str, int], ...] = ()  # the keys under which credit finds them
        self.deliveries: dict[int, NatsDelivery] = {}
        self.verdict = jetstream.ACK


class NatsDelivery(Delivery):
    __slots__ = ("_held", "_holder", "_in_window", "_number", "_quiet_s", "_replies")

    def __init__(self, request: Request, holder: Holder, held: HeldMessage, number: int) -> None:
        self.request, self.cancelled, self.on_cancel, self.on_credit = request, False, None, None
        self.queued_ns = held.queued_ns
        self._holder = holder
        self._held = held
        self._number = number
        self._replies = self._quiet_s = 0
        self._in_window = True

    def leave_window(self) -> None:
        if self._in_window:
            self._in_window = False
            self._held.holdings.release(answered=0, from_window=1)

    def claim_sequence(self, on_lost: Callable[[], None]) -> Callable[[], None]:
        subject, producer = subjects.sequence(self.request.model, sequence_of(self.request)), self._held.producer
        return self._holder.claim(sent_by(producer, subject) if producer else subject, on_lost)

    def say_held(self) -> None:
        if self._number in self._held.deliveries and not self.cancelled:
            note = Reply([], final=False, bare=True)
            self._holder.replier.send(self._held.sender, self._number, note, None, self._replies)

    def tick(self, tick_s: int) -> None:
        """The caller times its deadline. This one is for a caller whose cancellation never came."""
        self._quiet_s += tick_s
        if self._quiet_s > self.request.timeout_s + DEADLINE_MARGIN_S:
            self.drop(timed_out(self.request))
        self.say_held()

    def drop(self, error: InferError) -> None:
        if self._number in self._held.deliveries and not self.cancelled:
            self._holder.replier.send(self._held.sender, self._number, Reply.failure(error), None, self._replies)
            self.mark_cancelled()

    def respond(self, reply: Reply) -> None:
        held, holder, index = self._held, self._holder, self._replies
        self._replies, self._quiet_s = index + 1, 0
        if reply.final:
            del held.deliveries[self._number]
            self.on_cancel = self.on_credit = None
        if not (self.cancelled or holder.replier.send(held.sender, self._number, reply, self.request, index)):
            asyncio.get_running_loop().call_soon(self.mark_cancelled)  # not from within its own response
        if reply.final:
            held.holdings.release(1, self._in_window)
            self._in_window = False
            if not held.deliveries:
                holder.release(held)

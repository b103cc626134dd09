"""Deliveries that stand in for others, to see their replies on the way out."""

from collections import deque
from collections.abc import Callable
from functools import partial

from inferbus.bus.base import Delivery
from inferbus.protocol.messages import Reply


class Relay(Delivery):
    __slots__ = ("_on_reply", "_original")

    def __init__(self, original: Delivery, on_reply: Callable[[Reply], None]) -> None:
        self.request, self.cancelled, self.on_cancel, self.on_credit = original.request, original.cancelled, None, None
        self.queued_ns = original.queued_ns
        self._original = original
        self._on_reply = on_reply
        original.on_cancel, original.on_credit = self.mark_cancelled, self.pass_credit

    def leave_window(self) -> None:
        self._original.leave_window()

    def claim_sequence(self, on_lost: Callable[[], None]) -> Callable[[], None]:
        return self._original.claim_sequence(on_lost)

    def respond(self, reply: Reply) -> None:
        if reply.final:
            self.on_cancel = self.on_credit = None
        self._on_reply(reply)


class ReplyOrder:
    """Holds replies back until those of every earlier request have gone."""

    def __init__(self) -> None:
        self._places: deque[tuple[Delivery, deque[Reply]]] = deque()

    def admit(self, delivery: Delivery) -> Delivery:
        replies = deque[Reply]()
        self._places.append((delivery, replies))
        return Relay(delivery, partial(self._hold, replies))

    def _hold(self, replies: deque[Reply], reply: Reply) -> None:
        replies.append(reply)
        while self._places and self._places[0][1]:
            delivery, ready = self._places[0]
            if (first := ready.popleft()).final:
                self._places.popleft()
            delivery.respond(first)

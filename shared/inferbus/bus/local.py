"""A request whose caller and worker share a process, so that it passes by reference."""

import asyncio
from collections.abc import Callable

from inferbus.bus.base import Delivery, OnReply
from inferbus.messages import Reply, Request


class LocalDelivery(Delivery):
    """Both ends of one request: the caller's ticket and the worker's delivery."""

    __slots__ = ("_on_reply", "_on_settled", "_submitting")

    def __init__(self, request: Request, on_reply: OnReply) -> None:
        self.request, self.cancelled, self.on_cancel = request, False, None
        self._on_reply: OnReply | None = on_reply
        self._on_settled: Callable[[], None] | None = None
        self._submitting = False

    def hand_to(self, on_delivery: Callable[[Delivery], None], on_settled: Callable[[], None]) -> None:
        self._on_settled, self._submitting = on_settled, True
        on_delivery(self)
        self._submitting = False

    def cancel(self) -> None:
        if self._on_reply is not None:
            self._on_reply = None
            self.mark_cancelled()

    def respond(self, reply: Reply) -> None:
        if self._submitting:  # refused on sight, before its caller has the ticket
            asyncio.get_running_loop().call_soon(self.respond, reply)
            return
        on_reply, self._on_reply, self.on_cancel = self._on_reply, None, None
        if self._on_settled is not None:
            self._on_settled()
        if on_reply is not None:
            on_reply(reply)

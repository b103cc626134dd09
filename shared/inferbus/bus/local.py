"""A request whose caller and worker share a process, so that it passes by reference."""

import asyncio
from collections.abc import Callable

from inferbus.bus.base import Delivery, Holdings, OnReply
from inferbus.protocol.messages import Reply, Request


class LocalDelivery(Delivery):
    """Both ends of one request: the caller's ticket and the worker's delivery."""

    __slots__ = ("_holdings", "_in_window", "_on_reply", "_submitting")

    def __init__(self, request: Request, on_reply: OnReply) -> None:
        self.request, self.cancelled, self.on_cancel, self.on_credit, self.queued_ns = request, False, None, None, 0
        self._on_reply: OnReply | None = on_reply
        self._holdings: Holdings | None = None
        self._submitting = False
        self._in_window = 0

    def grant(self, taken: int) -> None:
        asyncio.get_running_loop().call_soon(self.pass_credit, taken)  # not from within its own reply

    def hand_to(self, on_delivery: Callable[[Delivery], None], holdings: Holdings) -> None:
        self._holdings, self._in_window, self._submitting = holdings, 1 + len(self.request.other_ids), True
        holdings.take(1, self._in_window)
        on_delivery(self)
        self._submitting = False

    def cancel(self) -> None:
        if self._on_reply is not None:
            self._on_reply = None
            self.mark_cancelled()

    def leave_window(self) -> None:
        if self._in_window and self._holdings is not None:
            places, self._in_window = self._in_window, 0
            self._holdings.release(answered=0, from_window=places)

    def respond(self, reply: Reply) -> None:
        if self._submitting:  # refused on sight, before its caller has the ticket
            asyncio.get_running_loop().call_soon(self.respond, reply)
            return
        on_reply = self._on_reply
        if reply.final:
            self._on_reply = self.on_cancel = self.on_credit = None
            holdings, self._holdings = self._holdings, None
            if holdings is not None:
                holdings.release(1, self._in_window)
        if on_reply is not None:
            on_reply(reply)

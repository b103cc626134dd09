"""Sends each sequence's requests in order, to the worker that owns it.

An owner listens on the sequence's subject, so NATS itself knows whether there is one. Where there is none, the request
goes to the model's queue. The next request waits until a worker says that it holds this one.
"""

import time
from collections import deque
from collections.abc import Callable

from nats.aio.msg import Msg

from inferbus.bus.nats import subjects
from inferbus.bus.nats.link import Link
from inferbus.bus.nats.tickets import Ticket
from inferbus.protocol import wire


class SequenceSender:
    def __init__(self, link: Link, to_queue: Callable[[Ticket], None]) -> None:
        self._link = link
        self._to_queue = to_queue
        self._lines: dict[str, deque[Ticket]] = {}  # the requests that no worker holds yet
        self._offered: dict[str, Ticket] = {}  # by the subject on which NATS would say that nobody listens
        self._returns = subjects.private(link.id, "unowned")

    async def start(self) -> None:
        await self._link.subscribe(f"{self._returns}.*", self._receive_unowned)

    def send(self, ticket: Ticket) -> None:
        line = self._lines.setdefault(ticket.sequence, deque())
        line.append(ticket)
        if len(line) == 1:
            self._offer(ticket)

    def let_next_go(self, ticket: Ticket) -> None:
        """A worker holds the request, or it has ended."""
        self._offered.pop(f"{self._returns}.{ticket.number}", None)
        line = self._lines.get(ticket.sequence)
        if line and line[0] is ticket:
            line.popleft()
            if line:
                self._offer(line[0])
            else:
                del self._lines[ticket.sequence]
        elif line and ticket.message is None and ticket.heard_at is None:  # given up before its turn
            line.remove(ticket)

    def resume(self) -> None:
        """Send what had to wait for the link."""
        for first, *_ in self._lines.values():
            if first.heard_at is None and first.message is None and first.number not in first.queue.unsent:
                self._offer(first)

    def _offer(self, ticket: Ticket) -> None:
        if self._link.connected:
            returns = f"{self._returns}.{ticket.number}"
            self._offered[returns], ticket.heard_at = ticket, time.monotonic()
            self._link.post(ticket.sequence, wire.pack_envelope(self._link.caller_id, [ticket.entry]), returns)

    def _receive_unowned(self, status: Msg) -> None:
        if ticket := self._offered.pop(status.subject, None):
            ticket.heard_at = None
            self._to_queue(ticket)

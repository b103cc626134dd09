"""Looks once a second for requests that nothing will ever answer, so that none waits for its deadline."""

import asyncio
import time
from collections.abc import Callable, Iterator

import nats.errors

from inferbus.bus.base import no_worker, unknown_model
from inferbus.bus.nats import jetstream, subjects
from inferbus.bus.nats.link import LINK_ERRORS, Link
from inferbus.bus.nats.tickets import Message, Queue, Ticket
from inferbus.system.errors import Code, InferError, quoted

TICK_S = 1
WORKER_GRACE_S = 8  # how long requests wait for a model whose last worker has gone
SUSPECT_S = 3  # a worker speaks every second or two of each request that it holds
SILENCE_S = 7
_ENOUGH_PRESENT = 4  # a queue is taken in order, so what lies behind these is there too


class Watcher:
    def __init__(
        self, link: Link, abandon: Callable[[Ticket, InferError], None], resend: Callable[[Message], None]
    ) -> None:
        self._link = link
        self._abandon = abandon
        self._resend = resend
        self._looked_at = self._listening_since = time.monotonic()

    def look(self, queues: list[Queue]) -> None:
        now = time.monotonic()
        if not self._link.connected or now - self._looked_at > SUSPECT_S:  # the silence may be this process's own
            self._listening_since = now
        self._looked_at = now
        for queue in queues:
            if not queue.tickets:
                queue.unserved_since = None
            elif now - self._listening_since > SILENCE_S:
                self._abandon_silent(queue, now - SILENCE_S)

    async def ask_after(self, queue: Queue) -> None:
        await asyncio.gather(self._check_workers(queue), self._resend_vanished(queue))

    def _abandon_silent(self, queue: Queue, since: float) -> None:
        """No queue can stand in for the worker of a sequence, or of a stream that has begun."""
        for ticket in [each for each in queue.tickets.values() if each.heard_at and each.heard_at < since]:
            if ticket.message is None or ticket.replies:
                what = "sequence" if ticket.sequence else "stream"
                problem = f"the worker that had this {what} of model {quoted(queue.model)} was lost"
                self._abandon(ticket, InferError(Code.UNAVAILABLE, f"{problem}; start the {what} again"))

    async def _resend_vanished(self, queue: Queue) -> None:
        """A message leaves its queue once it is answered. If no reply has come, that or the queue itself was lost."""
        present = 0
        for message in list(_unheard_of(queue, time.monotonic() - SUSPECT_S)):
            if message.vanished:  # a tick ago, so its reply is not merely on the way
                self._resend(message)
            elif await jetstream.has_lost(self._link, queue.stream, message.pub_ack, message.head):
                message.vanished = True
            elif (present := present + 1) == _ENOUGH_PRESENT:
                return

    async def _check_workers(self, queue: Queue) -> None:
        try:
            await self._link.request(subjects.roll_call(queue.model), b"", TICK_S)
        except nats.errors.NoRespondersError:
            queue.unserved_since = queue.unserved_since or time.monotonic()
            if time.monotonic() - queue.unserved_since >= WORKER_GRACE_S:
                error = no_worker(queue.model) if queue.existed else unknown_model(queue.model)
                for ticket in list(queue.tickets.values()):
                    self._abandon(ticket, error)
            return
        except LINK_ERRORS:
            pass  # a busy worker or a lost link says nothing of who serves the model
        queue.unserved_since = None


def _unheard_of(queue: Queue, since: float) -> Iterator[Message]:
    seen: set[Message] = set()
    for ticket in queue.tickets.values():
        message = ticket.message
        if message and message.pub_ack and message not in seen and max(message.sent_at, ticket.heard_at or 0) < since:
            seen.add(message)
            yield message

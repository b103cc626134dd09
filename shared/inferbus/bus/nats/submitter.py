"""The caller's side of the queues: publishing requests, and matching replies to them."""

import asyncio
import contextlib
import itertools
import logging
import time
from functools import partial

import nats.errors
from nats.aio.msg import Msg

from inferbus import tasks, wire
from inferbus.bus.base import MAX_QUEUED, OnReply, no_worker, queue_full, unknown_model
from inferbus.bus.nats import jetstream, subjects
from inferbus.bus.nats.lender import Lender
from inferbus.bus.nats.link import LINK_ERRORS, Link
from inferbus.bus.nats.pacing import GROUP_BYTES
from inferbus.bus.nats.sequences import SILENCE_S, SequenceSender
from inferbus.bus.nats.tickets import Message, Queue, Ticket
from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.memory.segments import Lease
from inferbus.messages import Reply, Request, sequence_of
from inferbus.tensors import attach_lease, fit_inline

log = logging.getLogger(__name__)

WORKER_GRACE_S = 8  # how long requests wait for a model whose last worker has gone
RESEND_S = 0.25
PUB_ACK_WAIT_S = 10


class Submitter:
    def __init__(self, link: Link, lender: Lender) -> None:
        self._link = link
        self._lender = lender
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._tickets: dict[int, Ticket] = {}
        self._queues: dict[str, Queue] = {}
        self._unconfirmed: dict[str, Message] = {}  # by the subject on which its PubAck will come
        self._confirmations = subjects.private(link.id, "stored")
        self._sequences = SequenceSender(link, self._enqueue)
        self._reconnected_at = -float("inf")
        self._watcher: asyncio.Task[None] | None = None
        link.on_connect.append(self._resend_all)

    async def start(self) -> None:
        await self._link.subscribe(subjects.inbox(self._link.id), self._receive_replies)
        await self._link.subscribe(f"{self._confirmations}.*", self._receive_pub_ack)
        await self._sequences.start()
        self._watcher = tasks.spawn(self._watch())

    async def close(self) -> None:
        if self._watcher is not None:
            await tasks.end_loops(self._watcher)

    def submit(self, request: Request, on_reply: OnReply) -> Ticket:
        queue = self._queues.get(request.model)
        if queue is None:
            queue = self._queues[request.model] = Queue(request.model)
        if len(queue.tickets) >= MAX_QUEUED:
            raise queue_full(request.model)
        number = next(self._numbers)
        inputs, loan = request.inputs, None
        if not fit_inline(inputs, self._link.max_inline_bytes):
            inputs, loan = self._lender.lend_large(inputs)
        try:
            entry = wire.pack_request(number, request, inputs)
            if len(entry) > self._link.max_message_bytes:
                raise ValueError(f"its id, names and parameters exceed {self._link.max_message_bytes} bytes")
        except (ValueError, TypeError, OverflowError) as error:
            if loan is not None:
                loan.end(reusable=True)
            raise invalid(f"the request for model {quoted(request.model)} cannot be sent: {error}") from None
        ticket = self._tickets[number] = queue.tickets[number] = Ticket(
            self.withdraw, queue, number, entry, loan, on_reply
        )
        if request.parameters and (sequence_id := sequence_of(request)) is not None:
            ticket.sequence = subjects.sequence(request.model, sequence_id)
            self._sequences.send(ticket)
        else:
            self._enqueue(ticket)
        return ticket

    def answer(self, number: int, reply: Reply, inputs_free: bool, index: int) -> None:
        ticket = self._tickets.get(number)
        if ticket is None or (on_reply := ticket.on_reply) is None:  # a duplicate, or nobody waits any more
            return
        if index != ticket.replies or (ticket.resent and reply.error):
            # Whoever is still running it must stop.
            lost = f"a response of model {quoted(ticket.queue.model)} was lost on its way; retry the request"
            self._abandon(ticket, reply.error or InferError(Code.UNAVAILABLE, lost))
        elif reply.final:
            self._retire(ticket, inputs_free)
            ticket.queue.group_size.answered += 1
            on_reply(reply)
        else:
            if ticket.sequence:
                self._sequences.let_next_go(ticket)
                ticket.heard_at = ticket.heard_at and time.monotonic()
            if not reply.bare:
                ticket.replies += 1
                on_reply(reply)

    def withdraw(self, ticket: Ticket) -> None:
        message = ticket.message
        if self._retire(ticket, inputs_free=False) is None or not (message or ticket.resent or ticket.heard_at):
            return
        if not ticket.queue.withdrawn:
            self._link.before_writing(partial(self._broadcast_withdrawn, ticket.queue))
        ticket.queue.withdrawn.append(wire.pack(wire.Numbered(ticket.number)))
        if message is not None:
            self._delete_if_unwanted(message)

    def _broadcast_withdrawn(self, queue: Queue) -> None:
        entries, queue.withdrawn = queue.withdrawn, []
        for group in wire.in_groups(entries, wire.MAX_ENTRIES, self._link.max_message_bytes):
            self._link.post(subjects.cancellations(queue.model), wire.pack_envelope(self._link.id, entries[group]))

    def _enqueue(self, ticket: Ticket) -> None:
        if ticket.message is not None:
            ticket.resent |= ticket.message.maybe_stored
            ticket.message = None
        queue = ticket.queue
        if not queue.unsent:
            self._link.before_writing(partial(self._publish, queue))
        queue.unsent[ticket.number] = ticket

    def _publish(self, queue: Queue) -> None:
        tickets, queue.unsent = list(queue.unsent.values()), {}
        self._publish_alike(queue, [ticket for ticket in tickets if ticket.resent], resent=True)
        self._publish_alike(queue, [ticket for ticket in tickets if not ticket.resent], resent=False)

    def _publish_alike(self, queue: Queue, tickets: list[Ticket], resent: bool) -> None:
        entries = [ticket.entry for ticket in tickets]
        now = time.monotonic()
        # Sequences that started in one message would all wait for one worker's slots.
        size = 1 if tickets and tickets[0].sequence else queue.group_size.at(now)
        for group in wire.in_groups(entries, size, min(GROUP_BYTES, self._link.max_message_bytes)):
            message = Message(queue, [ticket.number for ticket in tickets[group]], now, self._link.connected)
            for ticket in tickets[group]:
                ticket.message = message
            confirmation = f"{self._confirmations}.{next(self._numbers)}"
            self._unconfirmed[confirmation] = message
            self._link.post(queue.subject, wire.pack_envelope(self._link.id, entries[group], resent), confirmation)

    def _receive_pub_ack(self, ack: Msg) -> None:
        message = self._unconfirmed.pop(ack.subject, None)
        if message is None:
            return
        queue = message.queue
        if not ack.data:  # "no responders": there is no such stream
            message.maybe_stored = False
            if queue.existed or time.monotonic() - self._reconnected_at < WORKER_GRACE_S:
                self._loop.call_later(RESEND_S, self._resend, message)  # its workers are about to make it again
            else:
                self._refuse(message, unknown_model(queue.model))
            return
        queue.existed = True
        if b'"error"' not in ack.data:
            message.pub_ack = ack.data
            self._delete_if_unwanted(message)
        elif (refusal := jetstream.read_pub_ack(ack.data)).error_code == jetstream.STREAM_FULL:
            self._refuse(message, queue_full(queue.model))
        else:
            reason = f"NATS did not queue the request for model {quoted(queue.model)}: {refusal.description}"
            self._refuse(message, InferError(Code.UNAVAILABLE, reason))

    def _receive_replies(self, message: Msg) -> None:
        try:
            envelope = wire.unpack(message.data, wire.Envelope)
            answers = list(map(wire.read_reply, envelope.entries))
        except wire.MalformedError as error:
            log.warning("dropped a malformed reply: %s", error)
            return
        for entry, reply in answers:
            if entry.loan is not None:
                attach_lease(reply.outputs, Lease(partial(self._release, envelope.sender, entry.loan)))
            self.answer(entry.number, reply, entry.inputs_free, entry.index)

    def _release(self, owner: str, loan: bytes, reusable: bool) -> None:
        subject, payload = subjects.tensor_releases(owner), wire.pack(wire.Release(loan, reusable))
        with contextlib.suppress(RuntimeError):  # a lease may end on any thread, even after the loop has closed
            self._loop.call_soon_threadsafe(self._link.post, subject, payload)

    def _retire(self, ticket: Ticket, inputs_free: bool) -> OnReply | None:
        on_reply, ticket.on_reply = ticket.on_reply, None
        if on_reply is not None:
            del self._tickets[ticket.number], ticket.queue.tickets[ticket.number]
            ticket.queue.unsent.pop(ticket.number, None)
            if ticket.sequence:
                self._sequences.let_next_go(ticket)
            if ticket.loan is not None:
                ticket.loan.end(reusable=inputs_free)
                ticket.loan = None
        return on_reply

    def _abandon(self, ticket: Ticket, error: InferError) -> None:
        if on_reply := ticket.on_reply:
            self.withdraw(ticket)
            on_reply(Reply.failure(error))

    def _refuse(self, message: Message, error: InferError) -> None:
        for ticket in self._waiting_on(message):
            if on_reply := self._retire(ticket, inputs_free=False):
                on_reply(Reply.failure(error))

    def _waiting_on(self, message: Message) -> list[Ticket]:
        tickets = (self._tickets.get(number) for number in message.numbers)
        return [ticket for ticket in tickets if ticket is not None and ticket.message is message]

    def _delete_if_unwanted(self, message: Message) -> None:
        if message.pub_ack and not any(number in self._tickets for number in message.numbers):
            jetstream.delete_message(self._link, message.queue.model, jetstream.read_pub_ack(message.pub_ack).sequence)

    def _resend(self, message: Message) -> None:
        for ticket in self._waiting_on(message):
            self._enqueue(ticket)

    def _resend_all(self) -> None:
        """Either a request or its reply may have been lost with the last connection."""
        if self._link.generation > 1:
            self._reconnected_at = time.monotonic()
        self._unconfirmed.clear()
        for queue in self._queues.values():
            queue.unserved_since = None
        for ticket in self._tickets.values():
            if ticket.message is not None:
                self._enqueue(ticket)
        self._sequences.resume()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            overdue = time.monotonic() - PUB_ACK_WAIT_S
            for subject in [subject for subject, message in self._unconfirmed.items() if message.sent_at < overdue]:
                self._resend(self._unconfirmed.pop(subject))
            self._abandon_silent()
            self._queues = {model: queue for model, queue in self._queues.items() if queue.tickets or queue.existed}
            await asyncio.gather(*map(self._check_workers, [q for q in self._queues.values() if q.tickets]))
            for queue in self._queues.values():
                if not queue.tickets:
                    queue.unserved_since = None

    def _abandon_silent(self) -> None:
        """No queue stands behind a request that went straight to a worker."""
        silent_since = time.monotonic() - SILENCE_S
        for ticket in [each for each in self._tickets.values() if each.heard_at and each.heard_at < silent_since]:
            problem = f"the worker that had this sequence of model {quoted(ticket.queue.model)} was lost"
            self._abandon(ticket, InferError(Code.UNAVAILABLE, f"{problem}; start the sequence again"))

    async def _check_workers(self, queue: Queue) -> None:
        try:
            await self._link.request(subjects.roll_call(queue.model), b"", 1)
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

"""The caller's side of the queues: publishing requests, and matching replies to them."""

import asyncio
import contextlib
import itertools
import logging
import time
from functools import partial
from operator import attrgetter

from nats.aio.msg import Msg

from inferbus.bus.base import MAX_QUEUED, OnReply, not_queued, queue_full, unknown_model
from inferbus.bus.nats import jetstream, subjects
from inferbus.bus.nats.exporter import TensorExporter
from inferbus.bus.nats.link import Link
from inferbus.bus.nats.missing_queues import MissingQueues
from inferbus.bus.nats.pacing import GROUP_BYTES
from inferbus.bus.nats.sequences import SequenceSender
from inferbus.bus.nats.tickets import Message, Queue, Ticket
from inferbus.bus.nats.watcher import TICK_S, WORKER_GRACE_S, Watcher
from inferbus.bus.nats_users import is_producer
from inferbus.protocol import wire
from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import Reply, Request, sequence_of
from inferbus.protocol.segments import Lease
from inferbus.protocol.tensors import attach_lease, fit_inline
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, invalid, quoted

log = logging.getLogger(__name__)

RESEND_S = 0.25
PUB_ACK_WAIT_S = 4

_RESENT = attrgetter("resent")


class Submitter:
    def __init__(self, link: Link, exporter: TensorExporter) -> None:
        self._link = link
        self._exporter = exporter
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._tickets: dict[int, Ticket] = {}
        self._queues: dict[tuple[str, bool], Queue] = {}  # by model, and whether it is the background one
        self._unconfirmed: dict[str, Message] = {}  # by the subject on which its PubAck will come
        self._confirmations = subjects.private(link.id, "stored")
        self._sequences = SequenceSender(link, self._enqueue)
        self._missing = MissingQueues(link, self._unconfirmed, self._confirm) if is_producer(link.user) else None
        self._reconnected_at = -float("inf")
        self._watcher: asyncio.Task[None] | None = None
        link.on_connect.append(self._resend_all)

    async def start(self) -> None:
        await self._link.subscribe(subjects.inbox(self._link.caller_id), self._receive_replies)
        await self._link.subscribe(f"{self._confirmations}.*", lambda ack: self._confirm(ack.subject, ack.data))
        await self._sequences.start()
        self._watcher = tasks.spawn(self._watch())

    async def close(self) -> None:
        if self._watcher is not None:
            await tasks.end_loops(self._watcher)
        if self._missing is not None:
            await self._missing.close()

    def submit(self, request: Request, on_reply: OnReply) -> Ticket:
        key = request.model, request.background and sequence_of(request) is None
        queue = self._queues.get(key)
        if queue is None:
            queue = self._queues[key] = Queue(*key)
        if len(queue.tickets) >= MAX_QUEUED:
            raise queue_full(request.model)
        number = next(self._numbers)
        inputs, export = request.inputs, None
        if not fit_inline(inputs, self._link.max_inline_bytes):
            inputs, export = self._exporter.export_large(inputs, tenant=tenant_in(request.parameters))
        try:
            entry = wire.pack_request(number, request, inputs)
            if len(entry) > self._link.max_message_bytes:
                raise ValueError(f"its id, names and parameters exceed {self._link.max_message_bytes} bytes")
        except (ValueError, TypeError, OverflowError) as error:
            if export is not None:
                export.end()
            raise invalid(f"the request for model {quoted(request.model)} cannot be sent: {error}") from None
        ticket = self._tickets[number] = queue.tickets[number] = Ticket(
            self, queue, number, entry, export, on_reply, None, request.repeated
        )
        if request.parameters and (sequence_id := sequence_of(request)) is not None:
            ticket.sequence = subjects.sequence(request.model, sequence_id)
            self._sequences.send(ticket)
        else:
            self._enqueue(ticket)
        return ticket

    def answer(self, number: int, reply: Reply, index: int) -> None:
        ticket = self._tickets.get(number)
        if ticket is None or (on_reply := ticket.on_reply) is None:  # a duplicate, or nobody waits any more
            return
        if index != ticket.replies or (ticket.resent and reply.error):
            # Whoever is still running it must stop.
            lost = f"a response of model {quoted(ticket.queue.model)} was lost on its way; retry the request"
            self._abandon(ticket, reply.error or InferError(Code.UNAVAILABLE, lost))
        elif reply.final:
            self._retire(ticket)
            ticket.queue.group_size.answered += 1
            on_reply(reply)
        else:
            if ticket.sequence:
                self._sequences.let_next_go(ticket)
            ticket.heard_at = time.monotonic()
            if not reply.bare:
                ticket.replies += 1
                on_reply(reply)

    def withdraw(self, ticket: Ticket) -> None:
        message = ticket.message
        if self._retire(ticket) is None or not (message or ticket.resent or ticket.heard_at):
            return
        if not ticket.queue.withdrawn:
            self._link.before_writing(partial(self._broadcast_withdrawn, ticket.queue))
        ticket.queue.withdrawn.append(wire.pack(wire.Numbered(ticket.number)))
        if message is not None:
            self._delete_if_unwanted(message)

    def grant(self, ticket: Ticket, taken: int) -> None:
        credit = wire.pack_envelope(self._link.caller_id, [wire.pack(wire.Credit(ticket.number, taken))])
        self._link.post(subjects.credits(ticket.queue.model), credit)

    def _broadcast_withdrawn(self, queue: Queue) -> None:
        entries, queue.withdrawn = queue.withdrawn, []
        for group in wire.in_groups(entries, wire.MAX_ENTRIES, self._link.max_message_bytes):
            self._link.post(
                subjects.cancellations(queue.model), wire.pack_envelope(self._link.caller_id, entries[group])
            )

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
        if any(map(_RESENT, tickets)):
            self._publish_alike(queue, list(filter(_RESENT, tickets)), resent=True)
            tickets = list(itertools.filterfalse(_RESENT, tickets))
        self._publish_alike(queue, tickets, resent=False)

    def _publish_alike(self, queue: Queue, tickets: list[Ticket], resent: bool) -> None:
        entries = [ticket.entry for ticket in tickets]
        now = time.monotonic()
        # Sequences that started in one message would all wait for one worker's slots.
        size = 1 if tickets and tickets[0].sequence else queue.group_size.at(now)
        for group in wire.in_groups(entries, size, min(GROUP_BYTES, self._link.max_message_bytes)):
            envelope = wire.pack_envelope(self._link.caller_id, entries[group], resent)
            numbers = [ticket.number for ticket in tickets[group]]
            message = Message(queue, numbers, envelope[: jetstream.HEAD_BYTES], now, self._link.connected)
            for ticket in tickets[group]:
                ticket.message = message
            confirmation = f"{self._confirmations}.{next(self._numbers)}"
            self._unconfirmed[confirmation] = message
            self._link.post(queue.subject, envelope, confirmation)
            if self._missing is not None:
                self._missing.expect(confirmation, not queue.existed or now - self._reconnected_at < WORKER_GRACE_S)

    def _confirm(self, confirmation: str, pub_ack: bytes = b"") -> None:
        message = self._unconfirmed.pop(confirmation, None)
        if message is None:
            return
        queue = message.queue
        if not pub_ack:  # "no responders": there is no such stream
            message.maybe_stored = False
            if queue.existed or time.monotonic() - self._reconnected_at < WORKER_GRACE_S:
                self._loop.call_later(RESEND_S, self._resend, message)  # its workers are about to make it again
            else:
                self._refuse(message, unknown_model(queue.model))
            return
        queue.existed = True
        if b'"error"' not in pub_ack:
            message.pub_ack = pub_ack
            self._delete_if_unwanted(message)
        elif (refusal := jetstream.read_pub_ack(pub_ack)).error_code == jetstream.STREAM_FULL:
            self._refuse(message, queue_full(queue.model))
        elif refusal.error_code == jetstream.LEADERLESS:
            self._loop.call_later(RESEND_S, self._resend, message)
        else:
            self._refuse(message, not_queued(queue.model, refusal.description))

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
            self.answer(entry.number, reply, entry.index)

    def _release(self, owner: str, key: bytes) -> None:
        subject, payload = subjects.tensor_releases(owner), wire.pack(wire.Release(key))
        with contextlib.suppress(RuntimeError):  # a lease may end on any thread, even after the loop has closed
            self._loop.call_soon_threadsafe(self._link.post, subject, payload)

    def _retire(self, ticket: Ticket) -> OnReply | None:
        on_reply, ticket.on_reply = ticket.on_reply, None
        if on_reply is not None:
            del self._tickets[ticket.number], ticket.queue.tickets[ticket.number]
            ticket.queue.unsent.pop(ticket.number, None)
            if ticket.sequence:
                self._sequences.let_next_go(ticket)
            if ticket.export is not None:
                ticket.export.end()
                ticket.export = None
        return on_reply

    def _abandon(self, ticket: Ticket, error: InferError) -> None:
        if on_reply := ticket.on_reply:
            self.withdraw(ticket)
            on_reply(Reply.failure(error))

    def _refuse(self, message: Message, error: InferError) -> None:
        for ticket in self._waiting_on(message):
            if on_reply := self._retire(ticket):
                on_reply(Reply.failure(error))

    def _waiting_on(self, message: Message) -> list[Ticket]:
        tickets = (self._tickets.get(number) for number in message.numbers)
        return [ticket for ticket in tickets if ticket is not None and ticket.message is message]

    def _delete_if_unwanted(self, message: Message) -> None:
        if message.pub_ack and not message.vanished and self._tickets.keys().isdisjoint(message.numbers):
            jetstream.delete_message(self._link, message.queue.stream, jetstream.read_pub_ack(message.pub_ack).sequence)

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
        watcher, asking = Watcher(self._link, self._abandon, self._resend), dict[Queue, asyncio.Task[None]]()
        try:
            while True:
                await asyncio.sleep(TICK_S)
                overdue = time.monotonic() - PUB_ACK_WAIT_S
                for subject in [subject for subject, message in self._unconfirmed.items() if message.sent_at < overdue]:
                    self._resend(self._unconfirmed.pop(subject))
                self._queues = {key: queue for key, queue in self._queues.items() if queue.tickets or queue.existed}
                watcher.look(queues := list(self._queues.values()))
                asking = {queue: task for queue, task in asking.items() if not task.done()}
                asking |= {q: tasks.spawn(watcher.ask_after(q)) for q in queues if q.tickets and q not in asking}
        finally:
            for task in asking.values():
                task.cancel()

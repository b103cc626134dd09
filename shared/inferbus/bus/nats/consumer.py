"""The worker's side of one model's queue: a standing pull, acks, and cancellations."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable

from nats.aio.msg import Msg

from inferbus import tasks, wire
from inferbus.bus.base import MAX_QUEUED, Delivery, OnReply, Ticket
from inferbus.bus.local import LocalDelivery
from inferbus.bus.nats import jetstream, subjects
from inferbus.bus.nats.link import RETRY_S, Link
from inferbus.bus.nats.pacing import PullWindow
from inferbus.bus.nats.replier import Replier
from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.memory.segments import Lease
from inferbus.messages import Reply, Request
from inferbus.tensors import attach_lease, has_handles

log = logging.getLogger(__name__)

MAX_DELIVERIES = 2
TICK_S = 1


class PullConsumer:
    def __init__(
        self, link: Link, replier: Replier, model: str, window: int, on_delivery: Callable[[Delivery], None]
    ) -> None:
        self._link = link
        self._replier = replier
        self._model = model
        self._on_delivery = on_delivery
        self._window = PullWindow(window)
        self._pull_subject = jetstream.pull_subject(model)
        self._inbox = subjects.private(link.id, f"pull.{secrets.token_hex(6)}")
        self._held: set[_Held] = set()
        self._cancelled: OrderedDict[tuple[str, int], None] = OrderedDict()  # by sender and number
        self._pulling = False  # the queue is known to exist
        self._draining = False
        self._last_pull_at = 0.0
        self._ready, self._idle, self._look_again = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once the queue exists, however long NATS is away."""
        await self._link.subscribe(self._inbox, self._receive)
        await self._link.subscribe(subjects.cancellations(self._model), self._receive_cancellation)
        await self._link.subscribe(subjects.roll_call(self._model), self._answer_roll_call)
        self._link.on_connect.append(self._start_over)
        self._keeper = tasks.spawn(self._keep_pulling())
        await self._ready.wait()

    async def drain(self) -> None:
        self._draining = True
        await self._link.unsubscribe(self._inbox)
        while self._window.held:
            self._idle.clear()
            await self._idle.wait()
        await self.close()

    async def close(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper is None:
            return
        self._draining = True
        self._link.on_connect.remove(self._start_over)
        await tasks.end_loops(keeper)
        await self._link.flush()
        for subject in (self._inbox, subjects.cancellations(self._model), subjects.roll_call(self._model)):
            await self._link.unsubscribe(subject)

    def take_own(self, request: Request, on_reply: OnReply) -> Ticket | None:
        """Take this process's own request at once, if the queue would only hand it straight back."""
        if self._draining or not self._window.waits_for_work:
            return None
        self._window.held += 1
        delivery = LocalDelivery(request, on_reply)
        delivery.hand_to(self._on_delivery, self._release_own)
        return delivery

    def settle(self, delivery: "_Delivery", reply: Reply) -> None:
        held, lease = delivery.held, delivery.lease
        del held.deliveries[delivery.number]
        if not delivery.cancelled:
            inputs_free = lease is None or lease.reusable
            self._replier.send(held.sender, delivery.number, reply, delivery.request.timeout_s, inputs_free)
        self._window.held -= 1
        if not held.deliveries:
            self._release(held)

    def _release(self, held: "_Held") -> None:
        self._held.remove(held)
        # If the link has broken since, a reply may be lost: leave the message to be delivered again.
        if held.generation == self._link.generation:
            self._replier.acknowledge(held.ack_subject, held.verdict)
        self._made_room()

    def _release_own(self) -> None:
        self._window.held -= 1
        self._made_room()

    def _made_room(self) -> None:
        if not self._window.held:
            self._idle.set()
        self._link.before_writing(self._top_up)

    def _receive(self, message: Msg) -> None:
        if not message.reply:
            self._receive_status(message.headers or {})
            return
        held = _Held(message.reply, self._link.generation)
        self._held.add(held)
        try:
            self._unpack(message, held)
        except wire.MalformedError as error:
            log.warning("dropped a malformed message for model %s: %s", quoted(self._model), error)
            held.verdict = jetstream.TERMINATE
        self._window.received(len(held.deliveries))
        self._link.before_writing(self._top_up)
        if not held.deliveries:
            self._release(held)
        for delivery in list(held.deliveries.values()):
            self._on_delivery(delivery)

    def _unpack(self, message: Msg, held: "_Held") -> None:
        envelope = wire.unpack(message.data, wire.Envelope)
        sender = held.sender = envelope.sender
        refusal = self._refusal(envelope.version, jetstream.delivery_count(message.reply))
        if refusal is not None:
            held.verdict = jetstream.TERMINATE
        for entry in envelope.entries:
            number, request = wire.read_request(self._model, entry)
            request = refusal or request
            if isinstance(request, InferError):
                self._replier.send(sender, number, Reply.failure(request), 0, inputs_free=False)
            elif not (self._cancelled and (sender, number) in self._cancelled):
                held.deliveries[number] = _Delivery(request, self, held, number)

    def _refusal(self, version: int, deliveries: int) -> InferError | None:
        if version != wire.VERSION:
            return invalid(f"the request is in wire format {version}; this worker reads format {wire.VERSION}")
        if deliveries > MAX_DELIVERIES:
            return InferError(
                Code.UNAVAILABLE,
                f"{MAX_DELIVERIES} workers of model {quoted(self._model)} took this request and were lost before "
                "answering; see their logs, then retry",
            )
        return None

    def _receive_status(self, headers: dict[str, str]) -> None:
        if headers.get("Status") == "408" and (unused := headers.get("Nats-Pending-Messages", "")).isdigit():
            self._window.expired(int(unused))
            self._link.before_writing(self._top_up)
        else:
            self._pulling = False

    def _receive_cancellation(self, message: Msg) -> None:
        try:
            envelope = wire.unpack(message.data, wire.Envelope)
            numbers = {wire.unpack(entry, wire.Numbered).number for entry in envelope.entries}
        except wire.MalformedError:
            return
        for number in numbers:
            # The request may still be on its way, or share a message with others that are wanted.
            self._cancelled[envelope.sender, number] = None
            if len(self._cancelled) > MAX_QUEUED:
                self._cancelled.popitem(last=False)
        for held in [held for held in self._held if held.sender == envelope.sender]:
            for number in numbers:
                if delivery := held.deliveries.get(number):
                    delivery.mark_cancelled()

    def _answer_roll_call(self, message: Msg) -> None:
        if subjects.is_private(message.reply):
            self._link.post(message.reply, b"")

    def _top_up(self) -> None:
        if self._pulling and not self._draining and (count := self._window.top_up()):
            self._last_pull_at = time.monotonic()
            self._link.post(self._pull_subject, jetstream.pull_request(count), self._inbox)

    def _start_over(self) -> None:
        self._pulling = False
        self._look_again.set()

    async def _keep_pulling(self) -> None:
        reported = ""
        while True:
            for held in self._held:
                if held.generation == self._link.generation:
                    self._link.post(held.ack_subject, jetstream.IN_PROGRESS)
            # nats-server 2.9 meets a pull on a lost consumer with silence.
            if self._window.asked and time.monotonic() - self._last_pull_at > jetstream.PULL_EXPIRES_S + TICK_S:
                self._pulling = False
            if not self._pulling and self._link.connected:
                try:
                    await jetstream.ensure_queue(self._link, self._model)
                except jetstream.JetStreamError as error:
                    if str(error) != reported:
                        log.warning("cannot make the queue of model %s: %s", quoted(self._model), error)
                    reported = str(error)
                else:
                    self._pulling, self._window.asked = True, 0
                    self._top_up()
                    self._ready.set()
            await tasks.wait_for(self._look_again, TICK_S if self._pulling else RETRY_S)
            self._look_again.clear()


class _Held:
    """A message with requests that are not all answered."""

    __slots__ = ("ack_subject", "deliveries", "generation", "sender", "verdict")

    def __init__(self, ack_subject: str, generation: int) -> None:
        self.ack_subject = ack_subject
        self.generation = generation
        self.sender = ""
        self.deliveries: dict[int, _Delivery] = {}
        self.verdict = jetstream.ACK


class _Delivery(Delivery):
    __slots__ = ("_consumer", "held", "lease", "number")

    def __init__(self, request: Request, consumer: PullConsumer, held: _Held, number: int) -> None:
        self.request, self.cancelled, self.on_cancel = request, False, None
        self._consumer = consumer
        self.held = held
        self.number = number
        self.lease = Lease() if has_handles(request.inputs) else None
        if self.lease is not None:
            attach_lease(request.inputs, self.lease)

    def respond(self, reply: Reply) -> None:
        self.on_cancel = None
        self._consumer.settle(self, reply)

"""The worker's side of one model's queue: the requests that it holds, their acks, credit and cancellations."""

import asyncio
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial

from nats.aio.msg import Msg

from inferbus.bus.base import MAX_QUEUED, Delivery, OnReply, Ticket
from inferbus.bus.local import LocalDelivery
from inferbus.bus.nats import jetstream, producers, subjects
from inferbus.bus.nats.deliveries import HeldMessage, NatsDelivery
from inferbus.bus.nats.link import Link
from inferbus.bus.nats.presence import Presence
from inferbus.bus.nats.puller import Puller
from inferbus.bus.nats.replier import Replier
from inferbus.bus.nats_users import FROM, tenant_of
from inferbus.protocol import wire
from inferbus.protocol.messages import PINS, TENANT, Reply, Request, sequence_of
from inferbus.protocol.pins import is_refusal
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, invalid, quoted

log = logging.getLogger(__name__)

MAX_DELIVERIES = 2
MAX_REFUSED_PINS = 64
TICK_S = 1


class PullConsumer:
    def __init__(
        self,
        link: Link,
        replier: Replier,
        presence: Presence,
        model: str,
        window: int,
        on_delivery: Callable[[Delivery], None],
    ) -> None:
        self.leaving = False
        self._link = link
        self.replier = replier
        self._presence = presence
        self._model = model
        self._on_delivery = on_delivery
        self._claims: dict[str, list[Callable[[], None]]] = {}  # what to call if each is lost
        self._puller = Puller(
            link, model, window, lambda each: self._receive(each, each.reply), lambda: bool(self._claims)
        )
        self.holdings = self._puller.holdings
        # A queue and a window of their own keep background requests out of the way of live ones.
        self._background = Puller(
            link, model, window, lambda each: self._receive(each, each.reply, True), background=True
        )
        self._held: set[HeldMessage] = set()
        self._streams: dict[tuple[str, int], NatsDelivery] = {}
        self._cancelled: OrderedDict[tuple[str, int], None] = OrderedDict()  # by sender and number
        self._refused_pins = deque[int](maxlen=MAX_REFUSED_PINS)  # their hashes
        self._broadcasts = {
            subjects.cancellations(model): self._receive_cancellation,
            subjects.credits(model): self._receive_credit,
        }
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        for subject, handler in self._broadcasts.items():
            await self._link.subscribe(subject, handler)
        await producers.answer_all(self._link, subjects.roll_call(self._model), self._answer_roll_call)
        self._link.watch_pauses()
        self._link.on_disconnect.append(self._lose_sequences)
        self._presence.on_gone.append(self._drop_work_of)
        self._task = tasks.spawn(self._keep_showing_progress())
        await asyncio.gather(self._puller.start(), self._background.start())

    def resize(self, window: int, takes_all_waiting: bool) -> None:
        self._puller.resize(window, takes_all_waiting)
        self._background.resize(window, takes_all_waiting=False)

    async def drain(self) -> None:
        self.leaving = True
        await asyncio.gather(self._puller.stop(), self._background.stop())
        await self.holdings.wait_until_idle()
        await self._background.holdings.wait_until_idle()
        await self.close()

    async def close(self) -> None:
        task, self._task = self._task, None
        if task is None:
            return
        self._link.on_disconnect.remove(self._lose_sequences)
        self._presence.on_gone.remove(self._drop_work_of)
        await asyncio.gather(self._puller.stop(), self._background.stop())
        await tasks.end_loops(task)
        await self._link.flush()
        for subject in self._broadcasts:
            await self._link.unsubscribe(subject)
        await producers.stop_answering(self._link, subjects.roll_call(self._model))

    def take_own(self, request: Request, on_reply: OnReply) -> Ticket | None:
        """Take this process's own request at once, if the queue would only hand it straight back."""
        puller = self._background if request.background else self._puller
        if not puller.waits_for_work or sequence_of(request) is not None:
            return None
        if request.parameters and (pins := request.parameters.get(PINS)):
            if hash(pins) in self._refused_pins:
                return None
            on_reply = partial(self._note_refusal, hash(pins), on_reply)
        delivery = LocalDelivery(request, on_reply)
        delivery.hand_to(self._on_delivery, puller.holdings)
        return delivery

    def _note_refusal(self, pins: int, on_reply: OnReply, reply: Reply) -> None:
        """Another worker may have the pinned version, so such requests go to the queue from now on."""
        if reply.error is not None and is_refusal(reply.error):
            self._refused_pins.append(pins)
        on_reply(reply)

    def claim(self, subject: str, on_lost: Callable[[], None]) -> Callable[[], None]:
        """A sequence takes room in the window, and keeps a draining worker waiting, as a request does."""

        def release() -> None:
            self._claims[subject].remove(on_lost)
            if not self._claims[subject]:
                del self._claims[subject]
                self._link.listen(subject, None)
            self.holdings.release(1, 1)

        self._claims.setdefault(subject, []).append(on_lost)
        self._link.listen(subject, self._receive_direct)
        self.holdings.take(1, 1)
        return release

    def release(self, held: HeldMessage) -> None:
        self._held.remove(held)
        for key in held.streams:
            self._streams.pop(key, None)
        # If the link has broken since, a reply may be lost: leave the message to be delivered again.
        if held.ack_subject and held.generation == self._link.generation:
            self.replier.acknowledge(held.ack_subject, held.verdict)

    def _receive_direct(self, message: Msg) -> None:
        self._receive(message, "")

    def _receive(self, message: Msg, ack_subject: str, background: bool = False) -> int:
        if not self._link.is_in_touch():  # by now another worker has it, or its caller has been told
            return 0
        held = HeldMessage(
            ack_subject, self._link.generation, (self._background if background else self._puller).holdings
        )
        self._held.add(held)
        try:
            self._unpack(message, held, background)
        except wire.MalformedError as error:
            log.warning("dropped a malformed message for model %s: %s", quoted(self._model), error)
            held.verdict = jetstream.TERMINATE
        deliveries = list(held.deliveries.items())
        if not deliveries:
            self.release(held)
        elif held.sender in self._presence.absent:
            self._presence.probe(held.sender)
        held.holdings.take(len(deliveries), len(deliveries))
        for number, delivery in deliveries:
            in_sequence = delivery.request.parameters and sequence_of(delivery.request) is not None
            try:
                self._on_delivery(delivery)
            except Exception as error:  # or it and its neighbours would be held for ever
                log.exception("model %s could not take a request", quoted(self._model))
                if number in held.deliveries:
                    delivery.respond(Reply.failure(InferError(Code.INTERNAL, f"the worker failed: {error!r}")))
            if in_sequence:
                delivery.say_held()
        return len(deliveries)

    def _unpack(self, message: Msg, held: HeldMessage, background: bool) -> None:
        envelope = wire.unpack(message.data, wire.Envelope)
        sender = held.sender = envelope.sender
        if message.subject.startswith(FROM):
            held.producer = producers.producer_of(message.subject)
            producers.check_sender(held.producer, sender)
        deliveries = 1
        if held.ack_subject:
            deliveries, stored_ns = jetstream.read_ack_subject(held.ack_subject)
            held.queued_ns = max(0, time.time_ns() - stored_ns)
        repeated = envelope.resent or deliveries > 1
        refusal = self._refusal(envelope.version, deliveries)
        if refusal is not None:
            held.verdict = jetstream.TERMINATE
        problem = ""
        for entry in envelope.entries:
            try:
                number, request = wire.read_request(self._model, entry)
            except wire.MalformedError as error:
                problem = str(error)
                continue
            request = refusal or request
            if isinstance(request, InferError):
                self.replier.send(sender, number, Reply.failure(request))
            elif not (self._cancelled and (sender, number) in self._cancelled):
                request.repeated, request.background = repeated, background
                if held.producer:  # which keeps it to its own sequences and cached answers
                    request.parameters = (request.parameters or {}) | {TENANT: tenant_of(held.producer)}
                delivery = held.deliveries[number] = NatsDelivery(request, self, held, number)
                if request.streamed and not repeated:
                    self._streams[sender, number] = delivery
                    held.streams += ((sender, number),)
        if problem:
            raise wire.MalformedError(problem)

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

    def _receive_credit(self, message: Msg) -> None:
        try:
            envelope = wire.unpack(message.data, wire.Envelope)
            credits = [wire.unpack(entry, wire.Credit) for entry in envelope.entries]
        except wire.MalformedError:
            return
        for credit in credits:
            if delivery := self._streams.get((envelope.sender, credit.number)):
                delivery.pass_credit(credit.taken)

    def _drop_work_of(self, sender: str) -> None:
        error = InferError(Code.ABORTED, "the request was dropped, because its caller seemed to have gone; retry")
        for delivery in [each for held in self._held if held.sender == sender for each in held.deliveries.values()]:
            delivery.drop(error)

    def _lose_sequences(self) -> None:
        """While this worker is away, another may be given a sequence of the same id."""
        for on_lost in [each for claims in self._claims.values() for each in claims]:
            on_lost()

    def _answer_roll_call(self, message: Msg) -> None:
        if subjects.is_private(message.reply):
            self._link.post(message.reply, b"")

    def _show_progress(self) -> None:
        """To NATS, and to the callers of whatever has been here since the last tick."""
        for held in self._held:
            held.ticks += 1
            if held.ack_subject and held.generation == self._link.generation:
                self._link.post(held.ack_subject, jetstream.IN_PROGRESS)
        slow = [held for held in self._held if held.ticks > 1]
        for sender in {held.sender for held in slow}:
            self._presence.probe(sender)
        for delivery in [each for held in slow for each in held.deliveries.values()]:
            delivery.tick(TICK_S)

    async def _keep_showing_progress(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._show_progress()

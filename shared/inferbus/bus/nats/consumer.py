"""The worker's side of one model's queue: a standing pull, acks, and cancellations."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable

from nats.aio.msg import Msg

from inferbus import tasks, wire
from inferbus.bus.base import MAX_QUEUED, Delivery, Holdings, OnReply, Ticket
from inferbus.bus.local import LocalDelivery
from inferbus.bus.nats import jetstream, subjects
from inferbus.bus.nats.deliveries import Held, NatsDelivery
from inferbus.bus.nats.link import RETRY_S, Link
from inferbus.bus.nats.pacing import PullWindow
from inferbus.bus.nats.presence import Presence
from inferbus.bus.nats.replier import Replier
from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.messages import Reply, Request, sequence_of

log = logging.getLogger(__name__)

MAX_DELIVERIES = 2
TICK_S = 1
SWEEP_S = 0.005
SWEEP_MESSAGES = 256
SPARE_SWEEP_S = 0.05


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
        self._link = link
        self.replier = replier
        self._presence = presence
        self._model = model
        self._on_delivery = on_delivery
        self._window = PullWindow(window)
        self._pull_subject = jetstream.pull_subject(model)
        self._inbox = subjects.private(link.id, f"pull.{secrets.token_hex(6)}")
        self._sweep_inbox = f"{self._inbox}.swept"
        self._sweeps = False
        self._next_sweep: asyncio.TimerHandle | None = None
        self.holdings = Holdings(self._want_more)
        self._claims: dict[str, list[Callable[[], None]]] = {}  # what to call if each is lost
        self._held: set[Held] = set()
        self._streams: dict[tuple[str, int], NatsDelivery] = {}
        self._cancelled: OrderedDict[tuple[str, int], None] = OrderedDict()  # by sender and number
        self._pulling = False
        self._in_doubt = False  # of whether the queue exists
        self._draining = False
        self._last_pull_at = 0.0
        self._ready, self._look_again = asyncio.Event(), asyncio.Event()
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Returns once the queue exists, however long NATS is away."""
        await self._link.subscribe(self._inbox, self._receive_pulled)
        await self._link.subscribe(self._sweep_inbox, self._receive_swept)
        await self._link.subscribe(subjects.cancellations(self._model), self._receive_cancellation)
        await self._link.subscribe(subjects.roll_call(self._model), self._answer_roll_call)
        await self._link.subscribe(subjects.credits(self._model), self._receive_credit)
        self._link.holds_work = True
        self._link.on_connect.append(self._start_over)
        self._link.on_disconnect.append(self._lose_sequences)
        self._presence.on_gone.append(self._drop_work_of)
        self._keepers = [tasks.spawn(self._keep_pulling()), tasks.spawn(self._keep_showing_progress())]
        await self._ready.wait()

    def resize(self, window: int, sweeps: bool) -> None:
        self._window.size, self._sweeps = window, sweeps
        self._want_more()

    async def drain(self) -> None:
        self._draining = True
        await self._link.unsubscribe(self._inbox)
        await self._link.unsubscribe(self._sweep_inbox)
        await self.holdings.wait_until_idle()
        await self.close()

    async def close(self) -> None:
        keepers, self._keepers = self._keepers, []
        if not keepers:
            return
        self._draining = True
        self._link.on_connect.remove(self._start_over)
        self._link.on_disconnect.remove(self._lose_sequences)
        self._presence.on_gone.remove(self._drop_work_of)
        await tasks.end_loops(*keepers)
        await self._link.flush()
        broadcasts = subjects.cancellations(self._model), subjects.credits(self._model), subjects.roll_call(self._model)
        for subject in (self._inbox, self._sweep_inbox, *broadcasts):
            await self._link.unsubscribe(subject)

    def take_own(self, request: Request, on_reply: OnReply) -> Ticket | None:
        """Take this process's own request at once, if the queue would only hand it straight back."""
        waits_for_work = self._window.asked and self.holdings.in_window < self._window.size and not self._draining
        if not waits_for_work or sequence_of(request) is not None:
            return None
        delivery = LocalDelivery(request, on_reply)
        delivery.hand_to(self._on_delivery, self.holdings)
        return delivery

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
        self.holdings.unanswered += 1
        self.holdings.in_window += 1
        return release

    def release(self, held: Held) -> None:
        self._held.remove(held)
        for key in held.streams:
            self._streams.pop(key, None)
        # If the link has broken since, a reply may be lost: leave the message to be delivered again.
        if held.ack_subject and held.generation == self._link.generation:
            self.replier.acknowledge(held.ack_subject, held.verdict)

    def _receive_pulled(self, message: Msg) -> None:
        if message.reply:
            self._in_doubt = False
            self._window.received(self._receive(message, message.reply))
            self._want_more()
        else:
            self._receive_status(message.headers or {})

    def _receive_swept(self, message: Msg) -> None:
        if message.reply:
            self._receive(message, message.reply)

    def _receive_direct(self, message: Msg) -> None:
        self._receive(message, "")

    def _receive(self, message: Msg, ack_subject: str) -> int:
        if not self._link.is_in_touch():  # by now another worker has it, or its caller has been told
            return 0
        held = Held(ack_subject, self._link.generation)
        self._held.add(held)
        try:
            self._unpack(message, held)
        except wire.MalformedError as error:
            log.warning("dropped a malformed message for model %s: %s", quoted(self._model), error)
            held.verdict = jetstream.TERMINATE
        deliveries = list(held.deliveries.values())
        if not deliveries:
            self.release(held)
        elif held.sender in self._presence.absent:
            self._presence.probe(held.sender)
        self.holdings.unanswered += len(deliveries)
        self.holdings.in_window += len(deliveries)
        for delivery in deliveries:
            in_sequence = delivery.request.parameters and sequence_of(delivery.request) is not None
            self._on_delivery(delivery)
            if in_sequence:
                delivery.say_held()
        return len(deliveries)

    def _unpack(self, message: Msg, held: Held) -> None:
        envelope = wire.unpack(message.data, wire.Envelope)
        sender = held.sender = envelope.sender
        deliveries = 1
        if held.ack_subject:
            deliveries, stored_ns = jetstream.read_ack_subject(held.ack_subject)
            held.queued_ns = max(0, time.time_ns() - stored_ns)
        held.repeated = envelope.resent or deliveries > 1
        refusal = self._refusal(envelope.version, deliveries)
        if refusal is not None:
            held.verdict = jetstream.TERMINATE
        for entry in envelope.entries:
            number, request = wire.read_request(self._model, entry)
            request = refusal or request
            if isinstance(request, InferError):
                self.replier.send(sender, number, Reply.failure(request), 0, inputs_free=False)
            elif not (self._cancelled and (sender, number) in self._cancelled):
                delivery = held.deliveries[number] = NatsDelivery(request, self, held, number)
                if request.streamed and not held.repeated:
                    self._streams[sender, number] = delivery
                    held.streams += ((sender, number),)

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
            self._want_more()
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

    def _want_more(self) -> None:
        self._link.before_writing(self._top_up)

    def _top_up(self) -> None:
        if not self._pulling or self._draining:
            return
        if count := self._window.top_up(self.holdings.in_window):
            self._last_pull_at = time.monotonic()
            self._link.post(self._pull_subject, jetstream.pull_request(count), self._inbox)
        elif (self._sweeps or self._takes_a_spare) and not self._window.asked and self._next_sweep is None:
            delay_s = SWEEP_S if self._sweeps else SPARE_SWEEP_S
            self._next_sweep = asyncio.get_running_loop().call_later(delay_s, self._sweep)

    @property
    def _takes_a_spare(self) -> bool:
        """Sequences may fill every window for long, and a request of one that has ended must still be refused."""
        return bool(self._claims) and self.holdings.in_window == self._window.size

    def _sweep(self) -> None:
        """Workers with room have standing pulls, so what is still in the queue is wanted by none of them."""
        self._next_sweep = None
        count = SWEEP_MESSAGES if self._sweeps else int(self._takes_a_spare)
        if count and not self._draining and self.holdings.unanswered < MAX_QUEUED:
            self._link.post(self._pull_subject, jetstream.sweep_request(count), self._sweep_inbox)
        self._want_more()

    def _start_over(self) -> None:
        self._pulling = False
        self._look_again.set()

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

    async def _keep_pulling(self) -> None:
        reported = ""
        while True:
            # nats-server 2.9 meets a pull on a lost consumer with silence.
            if self._window.asked and time.monotonic() - self._last_pull_at > jetstream.PULL_EXPIRES_S + TICK_S:
                self._pulling = False
            if (self._in_doubt or not self._pulling) and self._link.connected:
                try:
                    await jetstream.ensure_queue(self._link, self._model)
                except jetstream.JetStreamError as error:
                    if str(error) != reported:
                        log.warning("cannot make the queue of model %s: %s", quoted(self._model), error)
                    reported, self._in_doubt = str(error), True
                else:
                    self._in_doubt = False
                    self._ready.set()
                if self._ready.is_set():  # a cluster's queues may work while it can answer no questions about them
                    self._pulling, self._window.asked = True, 0
                    self._top_up()
            await tasks.wait_for(self._look_again, TICK_S if self._pulling else RETRY_S)
            self._look_again.clear()

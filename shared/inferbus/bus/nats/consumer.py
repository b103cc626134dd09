"""The worker's side of one model's queue: a standing pull, acks, and cancellations."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from nats.aio.msg import Msg

from inferbus import tasks, wire
from inferbus.bus.base import MAX_QUEUED, Delivery
from inferbus.bus.nats import jetstream, subjects
from inferbus.bus.nats.link import RETRY_S, Link
from inferbus.bus.nats.pacing import PullWindow
from inferbus.bus.nats.replier import Replier
from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.memory.segments import Lease
from inferbus.messages import Reply, Request

log = logging.getLogger(__name__)

MAX_DELIVERIES = 2
TICK_S = 1

_Key = tuple[str, int]  # a request's sender and number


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
        self._deliveries: dict[_Key, _Delivery] = {}
        self._cancelled: OrderedDict[_Key, None] = OrderedDict()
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
        while self._held:
            self._idle.clear()
            await self._idle.wait()
        await self.close()

    async def close(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper is None:
            return
        self._draining = True
        self._link.on_connect.remove(self._start_over)
        await tasks.cancel(keeper)
        await self._link.flush()
        for subject in (self._inbox, subjects.cancellations(self._model), subjects.roll_call(self._model)):
            await self._link.unsubscribe(subject)

    def settle(self, delivery: "_Delivery", reply: Reply) -> None:
        if self._deliveries.get(delivery.key) is delivery:
            del self._deliveries[delivery.key]
        if not delivery.cancelled:
            self._replier.send(*delivery.key, reply, delivery.request.timeout_s, delivery.lease.reusable)
        self._release(delivery.held)

    def _release(self, held: "_Held") -> None:
        self._window.held -= 1
        held.unanswered -= 1
        if not held.unanswered:
            self._held.remove(held)
            # If the link has broken since, a reply may be lost: leave the message to be delivered again.
            if held.generation == self._link.generation:
                self._replier.acknowledge(held.ack_subject, held.verdict)
            if not self._held:
                self._idle.set()
        self._link.before_writing(self._top_up)

    def _receive(self, message: Msg) -> None:
        if not message.reply:
            self._receive_status(message.headers or {})
            return
        self._link.before_writing(self._top_up)
        try:
            envelope = wire.unpack_envelope(message.data)
        except wire.MalformedError as error:
            log.warning("dropped a malformed message for model %s: %s", quoted(self._model), error)
            envelope = wire.Envelope(wire.VERSION, "", ())
        self._window.received(len(envelope.entries))
        if not envelope.entries:
            self._link.post(message.reply, jetstream.TERMINATE)
            return
        held = _Held(message.reply, len(envelope.entries), self._link.generation)
        self._held.add(held)
        refusal = self._refusal(envelope.version, jetstream.delivery_count(message.reply))
        if refusal is not None:
            held.verdict = jetstream.TERMINATE
        for entry in envelope.entries:
            self._deliver(held, (envelope.sender, entry[0]), entry, refusal)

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

    def _deliver(self, held: "_Held", key: _Key, entry: Sequence[Any], refusal: InferError | None) -> None:
        if key in self._cancelled:
            self._release(held)
            return
        lease = Lease()
        try:
            if refusal is not None:
                raise refusal
            request = wire.read_request(self._model, entry, lease)
        except InferError as error:
            self._replier.send(*key, Reply.failure(error), 0, inputs_free=False)
            self._release(held)
            return
        delivery = self._deliveries[key] = _Delivery(request, self, held, key, lease)
        self._on_delivery(delivery)

    def _receive_status(self, headers: dict[str, str]) -> None:
        if headers.get("Status") == "408" and (unused := headers.get("Nats-Pending-Messages", "")).isdigit():
            self._window.expired(int(unused))
            self._link.before_writing(self._top_up)
        else:
            self._pulling = False

    def _receive_cancellation(self, message: Msg) -> None:
        try:
            envelope = wire.unpack_envelope(message.data)
        except wire.MalformedError:
            return
        for number, *_ in envelope.entries:
            # The request may still be on its way, or share a message with others that are wanted.
            self._cancelled[envelope.sender, number] = None
            if len(self._cancelled) > MAX_QUEUED:
                self._cancelled.popitem(last=False)
            if delivery := self._deliveries.get((envelope.sender, number)):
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

    __slots__ = ("ack_subject", "generation", "unanswered", "verdict")

    def __init__(self, ack_subject: str, unanswered: int, generation: int) -> None:
        self.ack_subject = ack_subject
        self.unanswered = unanswered
        self.generation = generation
        self.verdict = jetstream.ACK


class _Delivery(Delivery):
    __slots__ = ("_consumer", "held", "key", "lease")

    def __init__(self, request: Request, consumer: PullConsumer, held: _Held, key: _Key, lease: Lease) -> None:
        super().__init__(request)
        self._consumer = consumer
        self.held = held
        self.key = key
        self.lease = lease

    def respond(self, reply: Reply) -> None:
        self.on_cancel = None
        self._consumer.settle(self, reply)

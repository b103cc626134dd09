"""What every model version does with a request before it is scheduled: tracing, checks, ordering and the cache."""

import abc
import hashlib
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from inferbus.bus.base import Delivery, Relay
from inferbus.config.as_json import config_to_json
from inferbus.description import DESCRIBE, Description, Port, Sample
from inferbus.protocol import counters
from inferbus.protocol.messages import PINS, Pin, Pins, Reply, Request, sequence_of
from inferbus.protocol.pins import check_pin, key_of, merged, pin_of
from inferbus.protocol.protos import Message
from inferbus.system.errors import Code, InferError, quoted
from inferbus.system.tasks import spawn
from inferbus_workers.cache.lookup import ResponseCache
from inferbus_workers.instance.frames import Frame
from inferbus_workers.parameters.safety import runs_at_most_once
from inferbus_workers.repository.callees import Callees
from inferbus_workers.repository.ensemble_graph import steps_of
from inferbus_workers.repository.signature import Accepted, Signature
from inferbus_workers.scheduling.background import read_background_policy
from inferbus_workers.telemetry.drift.monitor import DriftMonitor
from inferbus_workers.telemetry.statistics import Statistics
from inferbus_workers.telemetry.tracing.tracer import Tracer

CANCELLED = InferError(Code.CANCELLED, "the caller has left")


@dataclass(frozen=True)
class VersionSetup:
    """What loading gives a version to work with."""

    tracer: Tracer = field(default_factory=Tracer)
    cache: ResponseCache | None = None  # used only if the config asks for it
    new_drift_monitor: Callable[[Message], DriftMonitor] | None = None  # given the completed config
    callees: Callees | None = None
    sample: Sample | None = None
    on_window_change: Callable[[], None] = lambda: None
    changed_at: float = 0  # see `Description`


class ServedVersion(abc.ABC):
    takes_all_waiting = False  # its rules need to see every waiting request, not only a window of them
    keeps_state = False
    broken = ""  # why an ensemble cannot run

    def __init__(
        self,
        number: int,
        config: Message,
        labels: dict[str, list[str]],
        statistics: Statistics,
        setup: VersionSetup | None = None,
    ) -> None:
        setup = setup or VersionSetup()
        self.number = number
        self.config = config
        self.labels = labels
        self.statistics = statistics
        self.signature = Signature(config)
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.runs_once = runs_at_most_once(config)
        self.tracer = setup.tracer
        self.drift = setup.new_drift_monitor(config) if setup.new_drift_monitor else None
        self.cache = setup.cache if config.response_cache.enable else None
        self.callees = setup.callees
        self.on_window_change = setup.on_window_change
        self.fingerprint = ""
        self.digest = b""  # the fingerprint, and its whole config
        self.token = secrets.token_hex(8)
        self.load_s = 0.0
        self.memory_bytes, self.memory_is_stated = 0, False
        self._sample, self._changed_at = setup.sample, setup.changed_at
        self._trial = self._steps_elsewhere = b""
        self._described: tuple[object, dict[str, Any]] = None, {}
        self._preparing = 0  # requests that wait for the cache
        in_order = config.dynamic_batching.preserve_ordering or config.sequence_batching.oldest.preserve_ordering
        self._order = ReplyOrder() if in_order else None

    @property
    @abc.abstractmethod
    def window(self) -> int:
        """How many requests to hold at a time."""

    @property
    def waiting(self) -> int:
        """How many requests are held and not started."""
        return 0

    @property
    def max_group_rows(self) -> int:
        """The most rows that it takes just now in a group of several requests."""
        return 0

    @property
    def sees_each_request(self) -> bool:
        """Whether anything here must look at requests one by one, which rules out groups of several."""
        watched = self.cache is not None or self.drift is not None or self._order is not None or bool(self._trial)
        return watched or self.decoupled or self.keeps_state or self.runs_once

    @property
    def busy(self) -> bool:
        """Whether stopping now would cost anyone an answer."""
        return bool(self._preparing or self.waiting)

    @property
    def trouble(self) -> str:
        """Why nothing can run just now, if that is so."""
        return ""

    @property
    def identity(self) -> bytes:
        """Changes whenever its answers might."""
        called = self.callees.identity if self.callees else b""
        others = self._trial + called + self._steps_elsewhere
        return f"{self.number} {self.config.name} ".encode() + self.digest + others

    @property
    def short_digest(self) -> str:
        return hashlib.sha256(self.digest).hexdigest()[:16] if self.digest else ""

    @property
    def config_json(self) -> dict[str, Any]:
        """Kept, because every model's is announced whenever any model loads."""
        if self._described[0] != (state := (id(self.config), self.decoupled)):
            self._described = state, config_to_json(self.config)
        return self._described[1]

    @property
    def loaded(self) -> "list[ServedVersion]":
        """What holds memory on its behalf."""
        return [self]

    @property
    def pids(self) -> list[int]:
        return []

    def finish_loading(self, fingerprint: str, written_config: Message, load_s: float) -> None:
        """Its files are read for their fingerprint while its instances load."""
        self.fingerprint, self.load_s = fingerprint, load_s
        self.digest = fingerprint.encode() + written_config.SerializeToString(deterministic=True)

    def note_memory(self, size_bytes: int, stated: bool = False) -> None:
        self.memory_bytes, self.memory_is_stated = size_bytes, stated

    def note_trial(self, revision: str) -> None:
        """Of a candidate that answers some of its requests. Empty once there is none."""
        self._trial = revision.encode()

    def note_steps_elsewhere(self, identities: bytes) -> None:
        """What other workers may answer an ensemble's steps with."""
        self._steps_elsewhere = identities

    def has_sequence(self, sequence_id: object) -> bool:
        return False

    def tell_instances(self, frame: Frame) -> None:  # noqa: B027 (an ensemble has none)
        pass

    def submit(self, delivery: Delivery) -> None:
        arrived_ns, request = time.monotonic_ns(), delivery.request
        if request.trace is not None:
            delivery = self.tracer.follow(delivery, self.number)
            request = delivery.request
        if request.repeated:
            self.statistics.count(counters.REDELIVERIES)
        if request.parameters:
            if reply := self._refusal_or_description(request):
                delivery.respond(reply)
                return
            if PINS in request.parameters and pin_of(request) is None:
                delivery = Relay(delivery, partial(self._name_itself, delivery))
        try:
            if self.decoupled or self.keeps_state or self.runs_once:
                self._check_once_and_streamed(delivery)
            accepted = self.signature.accept(request)
        except InferError as error:
            self.fail(delivery, error, arrived_ns)
            return
        if self._order is not None and not request.background:
            delivery = self._order.admit(delivery)
        if self.cache is not None and not (self.decoupled or self.keeps_state or sequence_of(request)):
            self._preparing += 1
            spawn(self._try_cache(self.cache, delivery, accepted, arrived_ns))
        else:
            self.schedule(delivery, accepted, arrived_ns)

    @abc.abstractmethod
    def schedule(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        """See that a valid request gets its final response."""

    @abc.abstractmethod
    async def stop(self, error: InferError | None = None) -> None:
        """Free what the version holds. Waiting requests get `error`; without one, they are left for another worker."""

    def fail(
        self, delivery: Delivery, error: InferError, arrived_ns: int, reason: str = "OTHER", called: Pins | None = None
    ) -> None:
        self.statistics.failed(error, time.monotonic_ns() - arrived_ns + delivery.queued_ns, reason)
        delivery.respond(Reply.failure(error, called))

    def _name_itself(self, delivery: Delivery, reply: Reply) -> None:
        key = key_of(delivery.request.model, delivery.request.version)
        reply.called = merged(reply.called, {key: Pin(self.number, self.fingerprint)})
        delivery.respond(reply)

    def _refusal_or_description(self, request: Request) -> Reply | None:
        """Neither counts in the model's statistics."""
        try:
            check_pin(request, self.number, self.fingerprint)
        except InferError as error:
            return Reply.failure(error)
        return self._describe() if not request.inputs and DESCRIBE in (request.parameters or ()) else None

    def _describe(self) -> Reply:
        config = self.config
        if self.broken:
            return Reply.failure(InferError(Code.UNAVAILABLE, f"model {quoted(config.name)} cannot run: {self.broken}"))
        inputs, outputs = (tuple(Port.of(config_to_json(t)) for t in side) for side in (config.input, config.output))
        kinds = self.decoupled, self.keeps_state, self.runs_once, read_background_policy(config).batch_s
        steps = (
            tuple((step.model, step.version) for step in steps_of(config)) if config.ensemble_scheduling.step else ()
        )
        facts = *kinds, self.fingerprint, steps, self.number, self._sample, self._changed_at
        return Description(config.name, config.max_batch_size, inputs, outputs, *facts).as_reply()

    def _check_once_and_streamed(self, delivery: Delivery) -> None:
        model = quoted(self.config.name)
        if self.decoupled and not delivery.request.streamed:
            raise InferError(
                Code.UNIMPLEMENTED,
                f"model {model} is decoupled, so it may give any number of responses; call it on a gRPC stream, "
                "with generate_stream, or from a model with exec(decoupled=True)",
            )
        if delivery.repeated:
            raise InferError(
                Code.UNAVAILABLE,
                f"a worker or a connection was lost with this request, and model {model} cannot safely run it twice; "
                "start again",
            )

    async def _try_cache(self, cache: ResponseCache, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        try:
            key = await cache.key_of(identity := self.identity, delivery.request, accepted.outputs)
            found = await cache.find(key)
        except InferError as error:
            self.fail(delivery, error, arrived_ns)
            return
        finally:
            self._preparing -= 1
        outcome = counters.CACHE_MISS if found is None else counters.CACHE_HIT
        self.statistics.looked_up(outcome, arrived_ns, delivery.queued_ns)
        if found is not None:
            delivery.respond(Reply(found.outputs, self.number, parameters=found.parameters, called=found.called))
        elif delivery.cancelled:
            self.fail(delivery, CANCELLED, arrived_ns)
        else:
            relay = Relay(delivery, partial(self._keep_and_respond, cache, identity, key, delivery))
            self.schedule(relay, accepted, arrived_ns)

    def _keep_and_respond(
        self, cache: ResponseCache, identity: bytes, key: bytes, delivery: Delivery, reply: Reply
    ) -> None:
        if reply.error is None and identity == self.identity:  # or a step has changed meanwhile
            spawn(cache.keep(key, list(reply.outputs), reply.parameters, reply.called))
        delivery.respond(reply)


class ReplyOrder:
    """Holds replies back until those of every earlier request have gone."""

    def __init__(self) -> None:
        self._places: deque[tuple[Delivery, deque[Reply]]] = deque()

    def admit(self, delivery: Delivery) -> Delivery:
        replies = deque[Reply]()
        self._places.append((delivery, replies))
        return Relay(delivery, partial(self._hold, replies))

    def _hold(self, replies: deque[Reply], reply: Reply) -> None:
        replies.append(reply)
        while self._places and self._places[0][1]:
            delivery, ready = self._places[0]
            if (first := ready.popleft()).final:
                self._places.popleft()
            delivery.respond(first)

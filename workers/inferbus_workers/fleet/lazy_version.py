"""A version that keeps its place on the queue while its instances come and go."""

import asyncio
import enum
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

from inferbus.bus.base import Delivery
from inferbus.protocol.protos import Message
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, LoadError, quoted
from inferbus_workers.instance.frames import Frame
from inferbus_workers.parameters.placement import PlacementConfig
from inferbus_workers.repository.signature import Accepted
from inferbus_workers.scheduling.version import CANCELLED, ServedVersion
from inferbus_workers.telemetry.statistics import Statistics

log = logging.getLogger(__name__)

RETRY_S = 5  # after a failed load, requests are refused for this long


class Role(enum.Enum):
    KEPT = enum.auto()  # this worker has one of the model's replicas
    ON_DEMAND = enum.auto()
    SPARE = enum.auto()  # other workers have all the replicas


class LazyVersion(ServedVersion):
    def __init__(
        self,
        number: int,
        config: Message,
        labels: dict[str, list[str]],
        statistics: Statistics,
        placement: PlacementConfig,
        load: Callable[[], Awaitable[ServedVersion]],
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(number, config, labels, statistics)
        self.keeps_state = config.HasField("sequence_batching")
        self.placement = placement
        self.role = Role.ON_DEMAND
        self.stands_by = False  # it leaves the queue to a worker that has the model loaded
        self.awake: ServedVersion | None = None
        self.used_at = time.monotonic()
        self.problem = ""  # with the last attempt to wake it
        self.failed_at = -math.inf
        self._load = load
        self._on_change = on_change
        self._held: dict[Delivery, int] = {}  # since when
        self._waking: asyncio.Task[None] | None = None
        self._leaving: dict[asyncio.Task[None], ServedVersion] = {}

    @property
    def window(self) -> int:
        if self.awake is not None:
            return 0 if self.role is Role.SPARE else self.awake.window
        return int(self.role is Role.ON_DEMAND and not self.stands_by)

    @property
    def waiting(self) -> int:
        return len(self._held) + (self.awake.waiting if self.awake else 0)

    @property
    def busy(self) -> bool:
        return bool(self._held or (self.awake and self.awake.busy))

    @property
    def trouble(self) -> str:
        return self.awake.trouble if self.awake else ""

    @property
    def identity(self) -> bytes:
        return super().identity + self.token.encode()  # its files are not read until it wakes

    @property
    def waking(self) -> bool:
        return self._waking is not None

    @property
    def loaded(self) -> list[ServedVersion]:
        return [*self._leaving.values(), *([self.awake] if self.awake else [])]

    def has_sequence(self, sequence_id: object) -> bool:
        return self.awake is not None and self.awake.has_sequence(sequence_id)

    def tell_instances(self, frame: Frame) -> None:
        if self.awake is not None:
            self.awake.tell_instances(frame)

    def submit(self, delivery: Delivery) -> None:
        self.used_at = time.monotonic()
        if self.awake is not None:
            self.awake.submit(delivery)
        elif self.used_at - self.failed_at < RETRY_S:
            self.fail(delivery, self._failure(), time.monotonic_ns())
        else:
            self._held[delivery] = time.monotonic_ns()
            delivery.on_cancel = partial(self._cancel, delivery)
            self.statistics.on_change()
            self.begin_waking()

    def schedule(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        raise AssertionError("`submit` passes requests on")

    def assign(self, role: Role, stands_by: bool = False) -> None:
        self.role, self.stands_by = role, stands_by

    def note_use(self, now: float) -> None:
        self.used_at = now

    def begin_waking(self) -> None:
        if self.awake is None and self._waking is None:
            self._waking = tasks.spawn(self._wake_for_requests())

    async def wake(self) -> None:
        """Raises `LoadError`."""
        self.awake = awake = await self._load()
        self.config, self.signature, self.labels = awake.config, awake.signature, awake.labels
        self.decoupled, self.keeps_state, self.takes_all_waiting = (
            awake.decoupled,
            awake.keeps_state,
            awake.takes_all_waiting,
        )
        if self.digest not in (b"", awake.digest):  # its files changed while it slept
            self.token = awake.token
        self.digest, self.fingerprint, self.callees = awake.digest, awake.fingerprint, awake.callees
        self.problem, self.load_s, self.used_at = "", awake.load_s, time.monotonic()

    def sleep(self) -> "asyncio.Task[None]":
        """Only while it is not busy. The task ends when the memory is free."""
        awake, self.awake = self.awake, None
        assert awake is not None
        self._leaving[stopping := tasks.spawn(awake.stop())] = awake
        stopping.add_done_callback(self._leaving.pop)
        self._on_change()
        return stopping

    async def stop(self, error: InferError | None = None) -> None:
        await tasks.cancel(*filter(None, [self._waking]))
        if error is not None:
            self._fail_held(error)
        awake, self.awake = self.awake, None
        await asyncio.gather(*self._leaving, *([awake.stop(error)] if awake else []))

    async def _wake_for_requests(self) -> None:
        try:
            await self.wake()
        except Exception as error:
            self.problem, self.failed_at = str(error), time.monotonic()
            unexpected = not isinstance(error, LoadError)
            log.error("cannot load model %s: %s", quoted(self.config.name), error, exc_info=unexpected)
            self._fail_held(self._failure())
        finally:
            self._waking = None
        held, self._held = self._held, {}
        for delivery, since_ns in held.items():
            delivery.on_cancel = None
            delivery.queued_ns += time.monotonic_ns() - since_ns
            self.submit(delivery)
        self._on_change()

    def _cancel(self, delivery: Delivery) -> None:
        if (since_ns := self._held.pop(delivery, None)) is not None:
            self.fail(delivery, CANCELLED, since_ns)

    def _fail_held(self, error: InferError) -> None:
        held, self._held = self._held, {}
        for delivery, since_ns in held.items():
            self.fail(delivery, error, since_ns)

    def _failure(self) -> InferError:
        return InferError(Code.UNAVAILABLE, f"model {quoted(self.config.name)} did not load: {self.problem}")

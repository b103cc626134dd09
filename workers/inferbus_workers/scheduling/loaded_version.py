"""A model version whose instances run in this worker. It joins their pool to the scheduler that its config asks for."""

from collections.abc import Sequence
from typing import Protocol

from inferbus.bus.base import Bus, Delivery
from inferbus.protocol import counters
from inferbus.protocol.messages import Pins, Reply
from inferbus.system.errors import InferError
from inferbus_workers.executor.instance_handle import InstanceHandle
from inferbus_workers.executor.instance_pool import InstancePool
from inferbus_workers.executor.worker_context import WorkerContext
from inferbus_workers.instance.frames import Frame
from inferbus_workers.repository.folders import ModelSource
from inferbus_workers.repository.signature import Accepted
from inferbus_workers.scheduling.batch_executor import BatchExecutor, PendingRequest
from inferbus_workers.scheduling.dynamic import DynamicScheduler
from inferbus_workers.scheduling.sequences import SequenceScheduler
from inferbus_workers.scheduling.version import ServedVersion, VersionSetup
from inferbus_workers.telemetry.statistics import Statistics


class Scheduler(Protocol):
    """Holds a version's waiting requests, and gives batches of them to its executor."""

    executor: BatchExecutor
    takes_all_waiting: bool

    @property
    def window(self) -> int: ...

    @property
    def waiting(self) -> int: ...

    def admit(self, pending: PendingRequest) -> None:
        """See that it gets its final response."""

    def dispatch(self) -> None:
        """Start whatever can run now. Harmless at any time."""

    def fail_waiting(self, error: InferError) -> None: ...


class LoadedVersion(ServedVersion):
    def __init__(
        self,
        source: ModelSource,
        pool: InstancePool,
        labels: dict[str, list[str]],
        statistics: Statistics,
        bus: Bus,
        setup: VersionSetup,
    ) -> None:
        super().__init__(source.version, pool.config, labels, statistics, setup)
        self.keeps_state = self.config.HasField("sequence_batching")
        self._pool = pool
        self._sequences = SequenceScheduler(self, pool, bus, source.folder) if self.keeps_state else None
        self._scheduler: Scheduler = self._sequences or DynamicScheduler(self, pool, bus)
        self._executor = self._scheduler.executor
        self.takes_all_waiting = self._scheduler.takes_all_waiting

    @classmethod
    async def start(
        cls,
        source: ModelSource,
        context: WorkerContext,
        labels: dict[str, list[str]],
        statistics: Statistics,
        setup: VersionSetup,
    ) -> "LoadedVersion":
        """The instances load first, since they complete the config. Raises `LoadError`."""
        version: LoadedVersion | None = None

        def on_idle() -> None:
            if version is not None:
                version._scheduler.dispatch()

        def on_lost(instances: Sequence[InstanceHandle], reason: str) -> None:
            statistics.count(counters.RESTARTS)
            if version is not None and version._sequences is not None:
                version._sequences.lose_instances(instances, reason)

        pool = InstancePool(source, context, on_idle, on_lost)
        await pool.start()
        try:
            version = cls(source, pool, labels, statistics, context.bus, setup)
        except BaseException:
            await pool.stop()
            raise
        return version

    @property
    def window(self) -> int:
        return self._scheduler.window

    @property
    def waiting(self) -> int:
        return self._scheduler.waiting

    @property
    def max_group_rows(self) -> int:
        return self._scheduler.max_group_rows if isinstance(self._scheduler, DynamicScheduler) else 0

    @property
    def busy(self) -> bool:
        return super().busy or self._executor.busy or bool(self._sequences and self._sequences.open_ids)

    @property
    def pids(self) -> list[int]:
        return self._pool.pids

    @property
    def trouble(self) -> str:
        return self._pool.trouble

    def has_sequence(self, sequence_id: object) -> bool:
        return self._sequences is not None and sequence_id in self._sequences.open_ids

    def tell_instances(self, frame: Frame) -> None:
        self._pool.tell(frame)

    def schedule(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        if (pending := self._executor.prepare(delivery, accepted, arrived_ns)) is not None:
            self._scheduler.admit(pending)

    def fail(
        self, delivery: Delivery, error: InferError, arrived_ns: int, reason: str = "OTHER", called: Pins | None = None
    ) -> None:
        """A group's failure is not rerun, logged or counted, since its ensemble sends each request again."""
        if delivery.request.other_ids:
            delivery.respond(Reply.failure(error))
        else:
            super().fail(delivery, error, arrived_ns, reason, called)

    async def stop(self, error: InferError | None = None) -> None:
        await self._executor.stop(error)
        if error is not None:
            self._scheduler.fail_waiting(error)

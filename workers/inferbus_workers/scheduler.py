"""Feeds one model version's batches to its instances. It owns the timers; the batcher makes the decisions."""

import asyncio
import logging
import time
from collections.abc import Hashable, Sequence
from functools import partial

from msgspec import Struct

from inferbus.bus.base import Bus, Delivery
from inferbus.errors import Code, InferError, quoted
from inferbus.messages import Reply
from inferbus.protos import Message
from inferbus.tasks import spawn
from inferbus.tensors import has_handles
from inferbus_workers.batcher import Batcher, BatchPolicy
from inferbus_workers.instance.frames import Failure, Results, Task
from inferbus_workers.instance.group import InstanceGroup
from inferbus_workers.instance.lane import Lane
from inferbus_workers.signature import Accepted
from inferbus_workers.statistics import Statistics
from inferbus_workers.version import CANCELLED, ServedVersion

log = logging.getLogger(__name__)

MAX_CRASHES = 2  # a request that is in this many dying batches is taken for their cause
MAX_GATHER_NS = 500_000  # how long an idle instance waits for the end of a busy loop turn


class _Job(Struct, eq=False):
    delivery: Delivery
    task: Task
    rows: int
    shapes: Hashable
    arrived_ns: int
    crashes: int = 0
    lane: Lane | None = None


class BatchScheduler(ServedVersion):
    def __init__(
        self, number: int, instances: InstanceGroup, labels: dict[str, list[str]], statistics: Statistics, bus: Bus
    ) -> None:
        super().__init__(number, instances.config, labels, statistics)
        self._bus = bus
        self._instances = instances
        self._policy = _batch_policy(self.config)
        self._batcher = Batcher[_Job](self._policy)
        self._loop = asyncio.get_running_loop()
        self._wake_up: asyncio.Handle | None = None
        self._gathering_until_ns: int | None = None
        instances.on_idle = self._dispatch

    @property
    def window(self) -> int:
        return (self._instances.count + 1) * max(self._policy.max_rows, 1)

    @property
    def waiting(self) -> int:
        return len(self._batcher)

    @property
    def trouble(self) -> str:
        return self._instances.trouble

    def schedule(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        request = delivery.request
        task = Task(request.inputs, accepted.outputs, accepted.rows, request.id, request.parameters)
        job = _Job(delivery, task, accepted.rows, accepted.shapes, arrived_ns)
        if has_handles(request.inputs):
            spawn(self._fetch_and_enqueue(job))
        else:
            self._enqueue(job)

    async def stop(self) -> None:
        await self._instances.stop()

    async def _fetch_and_enqueue(self, job: _Job) -> None:
        try:
            job.task.inputs = await self._bus.fetch(job.task.inputs)
        except InferError as error:
            self.fail(job.delivery, error, job.arrived_ns)
            return
        if job.delivery.cancelled:
            self.fail(job.delivery, CANCELLED, job.arrived_ns)
        else:
            self._enqueue(job)

    def _enqueue(self, job: _Job) -> None:
        job.delivery.on_cancel = partial(self._cancel, job)
        self._batcher.add(job)
        if self._gathering_until_ns is None:
            # Not at once: the requests that arrive in this loop turn belong in one batch.
            self._gathering_until_ns = job.arrived_ns + MAX_GATHER_NS
            self._loop.call_soon(self._dispatch)
        elif job.arrived_ns > self._gathering_until_ns and self._instances.idle:
            self._dispatch()

    def _cancel(self, job: _Job) -> None:
        if job.lane is not None:
            job.lane.cancel(job.task)
        elif self._batcher.remove(job):
            self.fail(job.delivery, CANCELLED, job.arrived_ns)

    def _dispatch(self) -> None:
        self._gathering_until_ns = None
        self.statistics.on_change()
        if self._wake_up is not None:
            self._wake_up.cancel()
            self._wake_up = None
        idle = self._instances.idle
        while idle and self._batcher:
            now_ns = time.monotonic_ns()
            batch = self._batcher.take(now_ns)
            if not batch:
                self._wake_up = self._loop.call_later(((self._batcher.due_ns() or 0) - now_ns) / 1e9, self._dispatch)
                return
            lane = idle.pop()
            for job in batch:
                job.lane = lane
            lane.execute([job.task for job in batch], partial(self._finished, batch, now_ns))

    def _finished(self, batch: Sequence[_Job], started_ns: int, outcome: Results, crashed: bool) -> None:
        for job in batch:
            job.lane = None
        if outcome.failure is not None:
            self._rerun_or_fail(batch, outcome.failure.as_error(), crashed)
            self._dispatch()
            return
        self._dispatch()  # first, so that the instance works while the replies are encoded
        self._answer(batch, started_ns, outcome)

    def _answer(self, batch: Sequence[_Job], started_ns: int, outcome: Results) -> None:
        compute = outcome.compute
        requests = rows = arrived_ns = 0
        for job, result in zip(batch, outcome.results, strict=True):
            try:
                if job.delivery.cancelled:
                    raise InferError(CANCELLED.code, CANCELLED.message)
                if isinstance(result, Failure):
                    raise result.as_error()
                self.signature.finish(result)
            except InferError as error:
                self.fail(job.delivery, error, job.arrived_ns, in_backend=True)
            else:
                requests, rows, arrived_ns = requests + 1, rows + job.rows, arrived_ns + job.arrived_ns
                job.delivery.respond(Reply(result, self.number, compute))
        if requests:
            total_ns, queue_ns = time.monotonic_ns() * requests - arrived_ns, started_ns * requests - arrived_ns
            self.statistics.succeeded(requests, rows, total_ns, queue_ns, compute)
            self.statistics.executed(sum(job.rows for job in batch), compute)

    def _rerun_or_fail(self, batch: Sequence[_Job], error: InferError, crashed: bool) -> None:
        """One request may have broken the batch, so each gets a run of its own."""
        for job in reversed(batch):
            job.crashes += crashed
            if job.delivery.cancelled:
                self.fail(job.delivery, CANCELLED, job.arrived_ns)
            elif job.crashes < MAX_CRASHES if crashed else len(batch) > 1:
                self._batcher.add_alone_and_first(job)
            else:
                if error.code is Code.INTERNAL:
                    log.error("model %s failed a request: %s", quoted(self.config.name), quoted(error.message))
                self.fail(job.delivery, error, job.arrived_ns, in_backend=True)


def _batch_policy(config: Message) -> BatchPolicy:
    if not config.HasField("dynamic_batching"):
        return BatchPolicy()
    batching = config.dynamic_batching
    return BatchPolicy(
        config.max_batch_size, frozenset(batching.preferred_batch_size), batching.max_queue_delay_microseconds * 1000
    )

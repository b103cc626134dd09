"""The scheduler of a model without sequences. It owns the timers; `SchedulingPolicy` and `QueueRules` decide."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from inferbus.bus.base import Bus
from inferbus.config.as_json import config_to_json
from inferbus.protocol import counters
from inferbus.protocol.protos import Message
from inferbus.protocol.tensors import has_handles
from inferbus.system.errors import Code, InferError
from inferbus_workers.executor.autoscaler import follow_queue
from inferbus_workers.executor.instance_handle import InstanceHandle
from inferbus_workers.executor.instance_pool import InstancePool
from inferbus_workers.instance import request_groups
from inferbus_workers.instance.frames import Results
from inferbus_workers.parameters.padding import Padding, read_padding
from inferbus_workers.scheduling.background import BackgroundShare, read_background_policy
from inferbus_workers.scheduling.batch_executor import BatchExecutor, PendingRequest
from inferbus_workers.scheduling.batcher import BatchPolicy
from inferbus_workers.scheduling.policy import Batch, ModelTraits, SchedulingPolicy
from inferbus_workers.scheduling.queue_rules import Place, QueueRules
from inferbus_workers.scheduling.version import CANCELLED, ServedVersion

MAX_GATHER_NS = 500_000  # how long an idle instance waits for the end of a busy loop turn


class DynamicScheduler:
    def __init__(self, version: ServedVersion, pool: InstancePool, bus: Bus) -> None:
        config, batching = version.config, version.config.dynamic_batching
        self.executor = BatchExecutor(version, pool, bus, self.dispatch, self._run_alone)
        self.takes_all_waiting = QueueRules.apply_to(batching)
        self._version = version
        self._pool = pool
        self._may_get_handles = bus.sends_handles
        self._loop = asyncio.get_running_loop()
        self._rules = QueueRules(config.name, batching) if self.takes_all_waiting else None
        self._padding = read_padding(config_to_json(config))
        self._batching = _batch_policy(config, self._padding)
        traits = ModelTraits(
            decoupled=version.decoupled,
            shares_process=pool.shares_process,
            spans_devices=pool.spans_devices,
            has_queue_rules=self._rules is not None,
            eager_batching=config.optimization.eager_batching,
        )
        share = BackgroundShare(read_background_policy(config), pool.batch_times)
        self._policy = SchedulingPolicy[PendingRequest, InstanceHandle](self._batching, share, traits, pool.acquire)
        self._gathering_until_ns: int | None = None
        self._come_singly = False  # the last batch was of one, and left nobody waiting, so gathering only delays
        if pool.placement.planner.most_instances > pool.count:
            pool.keep_running(follow_queue(pool, lambda: self.waiting, self._resized))

    @property
    def window(self) -> int:
        return (self._pool.count + 1) * max(self._batching.max_rows, 1)

    @property
    def waiting(self) -> int:
        return len(self._policy.background) + sum(pending.count for pending in self._policy.live)

    @property
    def max_group_rows(self) -> int:
        rows = self._batching.max_rows
        if (
            not rows
            or self._version.sees_each_request
            or self._rules
            or self._padding
            or self._batching.preferred_rows - {rows}
        ):
            return 0
        batch_s, instances = self._pool.batch_times.seconds_for(rows), self._pool.instances
        if (
            batch_s is None
            or batch_s > rows * request_groups.MAX_ROW_S
            or any(instance.device.scheduler.ranked for instance in instances)
        ):
            return 0
        return rows

    def _fetched(self, pending: PendingRequest, error: InferError | None) -> None:
        if error := error or self.executor.stopped_with or (CANCELLED if pending.delivery.cancelled else None):
            self.executor.fail(pending, error)
        else:
            self.admit(pending)

    def admit(self, pending: PendingRequest) -> None:
        if self._may_get_handles and has_handles(pending.payload.inputs):
            self.executor.fetch_inputs(pending, partial(self._fetched, pending))
            return
        if self._padding is not None:
            _mask_length(pending, self._padding)
        if pending.delivery.request.background:  # queue policies are for live requests
            batcher, pending.background, pending.rank = self._policy.background, True, -1
        elif self._rules is None or self._take_place(pending, self._rules):
            batcher = self._policy.live
        else:
            return
        pending.delivery.on_cancel = partial(self._cancel, pending)
        batcher.add(pending)
        if self._come_singly and self._pool.idle:
            self._come_singly = False
            self.dispatch()
        elif self._gathering_until_ns is None:
            # Not at once: the requests that arrive in this loop turn belong in one batch.
            self._gathering_until_ns = pending.arrived_ns + MAX_GATHER_NS
            self._loop.call_soon(self.dispatch)
        elif pending.arrived_ns > self._gathering_until_ns and self._pool.idle:
            self.dispatch()

    def _take_place(self, pending: PendingRequest, rules: QueueRules) -> bool:
        if self._pool.idle and self._policy.live:  # what can run at once is not waiting, and takes no place
            self.dispatch()
        try:
            place = rules.enter(pending.payload.parameters)
        except InferError as error:
            self.executor.fail(pending, error, "REJECTED" if error.code is Code.UNAVAILABLE else "OTHER")
            return False
        pending.rank = place.rank
        if place.timeout_s is not None:
            pending.timer = self._loop.call_later(place.timeout_s, self._time_out, pending, rules, place)
        return True

    def _leave_place(self, pending: PendingRequest) -> None:
        if self._rules is not None and pending.rank >= 0:
            self._rules.leave(pending.rank)
            pending.rank = -1  # a rerun has no place to leave
            if pending.timer is not None:
                pending.timer.cancel()

    def _time_out(self, pending: PendingRequest, rules: QueueRules, place: Place) -> None:
        self._policy.live.remove(pending)
        if place.delays:
            pending.rank += 1
            self._policy.live.add(pending)
        else:
            self._leave_place(pending)
            self.executor.fail(pending, rules.timed_out(place), "REJECTED")

    def _cancel(self, pending: PendingRequest) -> None:
        if pending.instance is not None:
            self.executor.tell_cancelled(pending)
        elif self._policy.queue_of(pending).remove(pending):
            self._leave_place(pending)
            self.executor.fail(pending, CANCELLED)

    def fail_waiting(self, error: InferError) -> None:
        for pending in self._policy.take_all():
            self._leave_place(pending)
            self.executor.fail(pending, error)

    def dispatch(self) -> None:
        self._gathering_until_ns = None
        self._version.statistics.on_change()
        decision = self._policy.schedule(self._pool.idle, time.monotonic_ns())
        for batch in decision.batches:
            requests = batch.requests
            if batch.left_unlike:
                self._version.statistics.count(counters.UNLIKE_SHAPES)
            if self._rules is not None:
                for pending in requests:
                    self._leave_place(pending)
            payloads = [pending.payload for pending in requests]
            self.executor.run(batch.instance, requests, payloads, partial(self._finished, batch))
        self.executor.dispatch_at(decision.wake_at_ns)
        if decision.crowded and self._version.decoupled:
            for instance in self._pool.instances:
                instance.say_crowded()

    def _finished(self, batch: Batch[PendingRequest, InstanceHandle], outcome: Results, crashed: bool) -> None:
        requests = batch.requests
        self._policy.finished(batch, time.monotonic_ns())
        self.executor.came_back(batch.instance, requests, crashed)
        if self._version.decoupled:
            self.executor.executed_streams(requests, outcome)
            self.dispatch()
        elif outcome.failure is not None:
            self._rerun_or_fail(requests, outcome.failure.as_error(), crashed)
            self.dispatch()
        else:
            if self._policy.live.count or self._policy.background.count:
                self.dispatch()  # first, so that the instance works while the replies are encoded
            else:
                self._come_singly = len(requests) == 1
            self.executor.answer(requests, outcome.results, batch.started_ns, outcome)

    def _run_alone(self, pending: PendingRequest) -> bool:
        if queued := self._policy.rerun_alone(pending):
            self._loop.call_soon(self.dispatch)
        return queued

    def _rerun_or_fail(self, requests: Sequence[PendingRequest], error: InferError, crashed: bool) -> None:
        for pending in reversed(requests):
            if pending.delivery.cancelled:
                self.executor.fail(pending, CANCELLED)
            elif not self._policy.rerun(pending, len(requests), crashed):
                self.executor.fail_in_model(pending, error)

    def _resized(self) -> None:
        self._version.on_window_change()
        self.dispatch()


def _batch_policy(config: Message, padding: Padding | None) -> BatchPolicy:
    if not config.HasField("dynamic_batching"):
        return BatchPolicy()
    batching = config.dynamic_batching
    return BatchPolicy(
        config.max_batch_size,
        frozenset(batching.preferred_batch_size),
        batching.max_queue_delay_microseconds * 1000,
        padding.max_waste if padding else None,
    )


def _mask_length(pending: PendingRequest, padding: Padding) -> None:
    """Let requests that differ only in length share a batch. One whose inputs disagree on it is never padded."""
    axes, inputs = padding.input_axes, pending.payload.inputs
    lengths = {tensor.shape[axes[tensor.name]] for tensor in inputs if tensor.name in axes}
    if len(lengths) == 1:
        pending.length = lengths.pop()
        pending.shapes = (
            pending.only_with,
            frozenset(
                (t.name, tuple(-1 if axis == axes.get(t.name) else size for axis, size in enumerate(t.shape) if axis))
                for t in inputs
            ),
        )

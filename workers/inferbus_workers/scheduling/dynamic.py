"""The scheduler of a model without sequences. It owns the timers; the batcher and the queue rules decide."""

import bisect
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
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
from inferbus_workers.scheduling.batcher import Batcher, BatchPolicy
from inferbus_workers.scheduling.queue_rules import Place, QueueRules
from inferbus_workers.scheduling.running import InstanceScheduler, PendingRequest
from inferbus_workers.scheduling.version import CANCELLED
from inferbus_workers.telemetry.statistics import Statistics

MAX_CRASHES = 2  # a request that is in this many dying batches is taken for their cause
MAX_GATHER_NS = 500_000  # how long an idle instance waits for the end of a busy loop turn
_OVERDUE_NS = 2**63  # a time at which no batch lingers


class DynamicScheduler(InstanceScheduler):
    def __init__(
        self, number: int, pool: InstancePool, labels: dict[str, list[str]], statistics: Statistics, bus: Bus
    ) -> None:
        super().__init__(number, pool, labels, statistics, bus)
        batching = self.config.dynamic_batching
        self._padding = read_padding(config_to_json(self.config))
        self._policy = _batch_policy(self.config, self._padding)
        self._batcher = Batcher[PendingRequest](self._policy)
        self._background = Batcher[PendingRequest](replace(self._policy, max_delay_ns=0))
        self._share = BackgroundShare(read_background_policy(self.config), pool.batch_times)
        self._rules = QueueRules(self.config.name, batching) if QueueRules.apply_to(batching) else None
        self._gathering_until_ns: int | None = None
        self._suspect_runs = False
        self._come_singly = False  # the last batch was of one, and left nobody waiting, so gathering only delays
        self.sweeps = self._rules is not None
        if pool.placement.planner.most_instances > pool.count:
            pool.keep_running(follow_queue(pool, lambda: self.waiting, lambda: self.on_window_change()))

    @property
    def window(self) -> int:
        return (self._pool.count + 1) * max(self._policy.max_rows, 1)

    @property
    def waiting(self) -> int:
        return len(self._background) + sum(pending.count for pending in self._batcher)

    @property
    def max_group_rows(self) -> int:
        rows = self._policy.max_rows
        if not rows or self.sees_each_request or self._rules or self._padding or self._policy.preferred_rows - {rows}:
            return 0
        batch_s, instances = self._pool.batch_times.seconds_for(rows), self._pool.instances
        if (
            batch_s is None
            or batch_s > rows * request_groups.MAX_ROW_S
            or any(instance.device_scheduler.ranked for instance in instances)
        ):
            return 0
        return rows

    def _admit(self, pending: PendingRequest) -> None:
        if self._padding is not None:
            _mask_length(pending, self._padding)
        if has_handles(pending.payload.inputs):
            self._fetch_inputs(pending, partial(self._fetched, pending))
        else:
            self._enqueue(pending)

    def _fetched(self, pending: PendingRequest, error: InferError | None) -> None:
        if error := error or self._stopped_with or (CANCELLED if pending.delivery.cancelled else None):
            self._fail(pending, error)
        else:
            self._enqueue(pending)

    def _enqueue(self, pending: PendingRequest) -> None:
        if pending.delivery.request.background:  # queue policies are for live requests
            batcher, pending.rank = self._background, -1
        elif self._rules is None or self._take_place(pending, self._rules):
            batcher = self._batcher
        else:
            return
        pending.delivery.on_cancel = partial(self._cancel, pending)
        batcher.add(pending)
        if self._come_singly and self._pool.idle:
            self._come_singly = False
            self._dispatch()
        elif self._gathering_until_ns is None:
            # Not at once: the requests that arrive in this loop turn belong in one batch.
            self._gathering_until_ns = pending.arrived_ns + MAX_GATHER_NS
            self._loop.call_soon(self._dispatch)
        elif pending.arrived_ns > self._gathering_until_ns and self._pool.idle:
            self._dispatch()

    def _take_place(self, pending: PendingRequest, rules: QueueRules) -> bool:
        if self._pool.idle and self._batcher:  # what can run at once is not waiting, and takes no place
            self._dispatch()
        try:
            place = rules.enter(pending.payload.parameters)
        except InferError as error:
            self._fail(pending, error, "REJECTED" if error.code is Code.UNAVAILABLE else "OTHER")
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
        self._batcher.remove(pending)
        if place.delays:
            pending.rank += 1
            self._batcher.add(pending)
        else:
            self._leave_place(pending)
            self._fail(pending, rules.timed_out(place), "REJECTED")

    def _cancel(self, pending: PendingRequest) -> None:
        if pending.instance is not None:
            self._tell_cancelled(pending)
        elif self._batcher_of(pending).remove(pending):
            self._leave_place(pending)
            self._fail(pending, CANCELLED)

    def _fail_waiting(self, error: InferError) -> None:
        while self._batcher or self._background:
            for pending in (self._batcher or self._background).take(_OVERDUE_NS):
                self._leave_place(pending)
                self._fail(pending, error)

    def _batcher_of(self, pending: PendingRequest) -> Batcher[PendingRequest]:
        return self._background if pending.delivery.request.background else self._batcher

    def _next_beside_background(self) -> tuple[Batcher[PendingRequest], list[PendingRequest]]:
        """Live requests do not linger for company, which would leave the instance idle in front of the others."""
        self._background.limit_rows(rows := self._share.rows(self._policy.max_rows or 1))
        batcher = self._batcher if self._batcher and not self._share.is_owed(rows) else self._background
        return batcher, batcher.peek(_OVERDUE_NS)

    def _dispatch(self) -> None:
        self._gathering_until_ns = None
        self.statistics.on_change()
        if self._wake_up is not None:
            self._dispatch_at(None)
        idle, priority = self._pool.idle, self._pool.priority
        for instance in priority.quickest_first(idle) if priority.spans_devices else idle[::-1]:
            now_ns = time.monotonic_ns()
            batcher = self._batcher
            if self._background:
                batcher, batch = self._next_beside_background()
            elif not (batch := batcher.peek(now_ns)):
                if self._batcher:
                    self._dispatch_at(self._batcher.due_ns())
                return
            if instance.partners and instance.would_wait and not self._may_go_early(instance, batch):
                continue
            # In a shared process a second crash names its cause only if nothing else runs.
            if self._running and self._pool.shares_process and (self._suspect_runs or batch[0].crashes):
                return
            # Not with live requests behind it, which would have to wait for other models too.
            lowest, rows = batcher is self._background and not self._batcher, 1
            if lowest or instance.device_scheduler.ranked:
                batch, rows = _first_rows(
                    batch, priority.most_rows(instance, lowest, sum(pending.rows for pending in batch))
                )
            if self._pool.reserve(instance, rows, lowest):
                self._suspect_runs = bool(batch[0].crashes)
                if batcher.pop(batch) and not batch[0].only_with:
                    self.statistics.count(counters.UNLIKE_SHAPES)
                if batcher is self._background:
                    self._share.started(sum(pending.rows for pending in batch))
                    instance.background = not self.decoupled  # which may still be answering earlier, live requests
                if self._rules is not None:
                    for pending in batch:
                        self._leave_place(pending)
                self._run(
                    instance,
                    batch,
                    [pending.payload for pending in batch],
                    partial(self._finished, instance, batch, now_ns),
                )
        if self.decoupled and self._batcher:
            for instance in self._pool.instances:
                instance.say_crowded()

    def _may_go_early(self, instance: InstanceHandle, batch: Sequence[PendingRequest]) -> bool:
        """To overlap the running batch. Not one that would gain by growing, or could be overtaken."""
        if instance.device_scheduler.ranked or self._background or self._rules is not None:
            return False
        is_full = len(self._batcher) > len(batch) or sum(pending.rows for pending in batch) >= self._policy.max_rows
        return is_full or self.config.optimization.eager_batching

    def _finished(
        self,
        instance: InstanceHandle,
        batch: Sequence[PendingRequest],
        started_ns: int,
        outcome: Results,
        crashed: bool,
    ) -> None:
        if self._background and not batch[0].delivery.request.background:
            self._share.passed_over((time.monotonic_ns() - started_ns) / 1e9)
        instance.background = False
        self._came_back(instance, batch, crashed)
        if self.decoupled:
            self._executed_streams(batch, outcome)
            self._dispatch()
        elif outcome.failure is not None:
            self._rerun_or_fail(batch, outcome.failure.as_error(), crashed)
            self._dispatch()
        else:
            if self._batcher or self._background:
                self._dispatch()  # first, so that the instance works while the replies are encoded
            else:
                self._come_singly = len(batch) == 1
            self._answer(batch, outcome.results, started_ns, outcome)

    def _run_alone(self, pending: PendingRequest) -> bool:
        if not pending.may_rerun:
            return False
        self._batcher_of(pending).add_alone_and_first(pending)
        self._loop.call_soon(self._dispatch)
        return True

    def _rerun_or_fail(self, batch: Sequence[PendingRequest], error: InferError, crashed: bool) -> None:
        """One request may have broken the batch, so each gets a run of its own."""
        for pending in reversed(batch):
            pending.crashes += crashed
            if pending.delivery.cancelled:
                self._fail(pending, CANCELLED)
            elif pending.may_rerun and (pending.crashes < MAX_CRASHES if crashed else len(batch) > 1):
                self._batcher_of(pending).add_alone_and_first(pending)
            else:
                self._fail_in_model(pending, error)


def _first_rows(batch: list[PendingRequest], most: int) -> tuple[list[PendingRequest], int]:
    """The requests that fit, at least one, and their rows."""
    totals = list(itertools.accumulate(pending.rows for pending in batch))
    count = max(1, bisect.bisect_right(totals, most))
    return batch[:count], totals[count - 1]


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

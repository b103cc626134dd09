"""What a model without sequences runs next, and on which instance. No I/O, and it is told the time.

A step is decide (`schedule`), execute (the caller's part), record (`finished`). These rules always hold:
- Live requests go before background ones, which get their minimum share of the time and whatever is left over.
- Beside a more urgent model, a batch is as short and as late as the device's scheduler says.
- A suspect, which was in a batch when its process died, runs again by itself, and with its process to itself.
- An instance is left idle only while a batch runs, until `Decision.wake_at_ns`, or because `acquire` said no.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from inferbus_workers.devices.scheduler import DeviceUse, quickest_first
from inferbus_workers.scheduling.background import BackgroundShare
from inferbus_workers.scheduling.batcher import Batchable, Batcher, BatchPolicy

MAX_CRASHES = 2  # a request that is in this many dying batches is taken for their cause
_ROWS: Callable[[Batchable], int] = attrgetter("rows")
_OVERDUE_NS = 2**63  # a time at which no batch lingers


class Schedulable(Batchable, Protocol):
    background: bool
    may_rerun: bool
    crashes: int
    only_with: Hashable


class Instance(Protocol):
    device: DeviceUse


R = TypeVar("R", bound=Schedulable)
N = TypeVar("N", bound=Instance)


@dataclass(frozen=True)
class ModelTraits:
    decoupled: bool = False
    shares_process: bool = False  # several of its instances do
    spans_devices: bool = False
    has_queue_rules: bool = False
    eager_batching: bool = False


class Batch(Struct, Generic[R, N]):
    instance: N
    requests: list[R]
    started_ns: int
    left_unlike: bool  # others had to stay behind for their shapes


class Decision(Struct, Generic[R, N]):
    batches: list[Batch[R, N]]
    wake_at_ns: int | None = None  # ask again then, even if nothing else has happened
    crowded: bool = False  # live requests are left waiting for an instance


class SchedulingPolicy(Generic[R, N]):
    def __init__(
        self, batching: BatchPolicy, share: BackgroundShare, traits: ModelTraits, acquire: Callable[[N], bool]
    ) -> None:
        """`acquire` is the rate limiter, which has the last word on each batch."""
        self.live = Batcher[R](batching)
        self.background = Batcher[R](replace(batching, max_delay_ns=0))
        self._max_rows = batching.max_rows
        self._share = share
        self._traits = traits
        self._acquire = acquire
        self._running = 0
        self._suspect_runs = False

    def queue_of(self, request: R) -> Batcher[R]:
        return self.background if request.background else self.live

    def take_all(self) -> list[R]:
        taken = []
        while queue := self.live or self.background:
            taken += queue.take(_OVERDUE_NS)
        return taken

    def schedule(self, idle: Sequence[N], now_ns: int) -> Decision[R, N]:
        """Take the batches that start now out of the queues. The caller must run each, and report it as `finished`."""
        decision: Decision[R, N] = Decision([])
        # Otherwise the one that ran last goes first, whose caches are warm.
        for instance in _quickest_first(idle) if self._traits.spans_devices else reversed(idle):
            queue, device = self.live, instance.device
            if self.background.count:
                queue, requests = self._next_beside_background()
            elif not (requests := queue.peek(now_ns)):
                if (due_ns := queue.due_ns()) is not None:
                    _wake_by(decision, due_ns)
                return decision
            if device.peers and device.would_wait and not self._may_overlap(device, requests):
                continue
            # In a shared process a second crash names its cause only if nothing else runs.
            if self._running and self._traits.shares_process and (self._suspect_runs or requests[0].crashes):
                return decision
            # Not with live requests behind it, which would have to wait for other models too.
            lowest = queue is self.background and not self.live
            if lowest or device.scheduler.ranked:
                requests = _first_rows(requests, device.most_rows(lowest, _rows(requests), now_ns / 1e9))
                if wait_s := device.ask(lowest, _rows(requests), now_ns / 1e9):
                    _wake_by(decision, now_ns + math.ceil(wait_s * 1e9))
                    continue
            if self._acquire(instance):
                decision.batches.append(self._start(instance, queue, requests, now_ns))
        decision.crowded = self.live.count > 0
        return decision

    def finished(self, batch: Batch[R, N], now_ns: int) -> None:
        self._running -= 1
        if self.background.count and not batch.requests[0].background:
            self._share.passed_over((now_ns - batch.started_ns) / 1e9)

    def rerun(self, request: R, batch_size: int, crashed: bool) -> bool:
        """One request may have broken a batch, so each gets a run of its own. Says no if this one is to fail."""
        request.crashes += crashed
        return (request.crashes < MAX_CRASHES if crashed else batch_size > 1) and self.rerun_alone(request)

    def rerun_alone(self, request: R) -> bool:
        if not request.may_rerun:
            return False
        self.queue_of(request).add_alone_and_first(request)
        return True

    def _next_beside_background(self) -> tuple[Batcher[R], list[R]]:
        """Live requests do not linger for company, which would leave the instance idle in front of the others."""
        self.background.limit_rows(rows := self._share.rows(self._max_rows or 1))
        queue = self.live if self.live and not self._share.is_owed(rows) else self.background
        return queue, queue.peek(_OVERDUE_NS)

    def _may_overlap(self, device: DeviceUse, requests: list[R]) -> bool:
        """With the running batch. Not one that would gain by growing, or could be overtaken."""
        if device.scheduler.ranked or self.background or self._traits.has_queue_rules:
            return False
        return len(self.live) > len(requests) or _rows(requests) >= self._max_rows or self._traits.eager_batching

    def _start(self, instance: N, queue: Batcher[R], requests: list[R], now_ns: int) -> Batch[R, N]:
        first, rows = requests[0], requests[0].rows if len(requests) == 1 else _rows(requests)
        self._running += 1
        self._suspect_runs = first.crashes > 0
        if first.background:
            self._share.started(rows)
        # A decoupled model may still be answering earlier, live requests.
        instance.device.start(rows, first.background and not self._traits.decoupled, now_ns / 1e9)
        return Batch(instance, requests, now_ns, queue.pop(requests) and not first.only_with)


def _wake_by(decision: Decision[R, N], due_ns: int) -> None:
    if decision.wake_at_ns is None or due_ns < decision.wake_at_ns:
        decision.wake_at_ns = due_ns


def _quickest_first(idle: Sequence[N]) -> list[N]:
    instances = {instance.device: instance for instance in idle}
    return [instances[device] for device in quickest_first(instances)]


def _rows(requests: list[R]) -> int:
    return sum(map(_ROWS, requests))


def _first_rows(requests: list[R], most: int) -> list[R]:
    """Those that fit, and at least one."""
    totals = list(itertools.accumulate(request.rows for request in requests))
    return requests[: max(1, bisect.bisect_right(totals, most))]

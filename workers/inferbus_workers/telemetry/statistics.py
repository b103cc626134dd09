"""Counts what each model version does, until the counts are handed to the registry.

A batch is only noted as it ends. Adding many up at once costs far less than adding each on a request's way.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, mul
from typing import Any

from inferbus.protocol import counters
from inferbus.protocol.messages import Compute
from inferbus.registry.records import LATEST
from inferbus.system.errors import Code, InferError
from inferbus_workers.telemetry.stage_times import Answered, bin_stage_times

ALL_TIMED_RUNS, TIMED_EVERY = 52, 13  # between two takes; a prime, so as not to fall in with batches

MAX_NOTED = 2048  # batches, which are then added up although nobody has asked

_FROM_CACHE = Compute()


class Statistics:
    def __init__(self, on_change: Callable[[], None], summarises: bool) -> None:
        self._summarises = summarises
        self.on_change = on_change
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._answered: list[Answered] = []
        self._executed = defaultdict[int, list[Compute]](list)  # by rows
        self._runs = 0
        self._steps: dict[int, list[int]] = {}  # by index: the step measures

    def succeeded(self, sent: Sequence[int], rows: int, started_ns: int, compute: Compute) -> None:
        """Count the requests of one batch, given when each was sent."""
        self._answered.append(Answered(sent, rows, started_ns, time.monotonic_ns(), compute))
        if len(self._answered) >= MAX_NOTED:
            self._add_up_answered()

    def count(self, name: str, amount: int = 1) -> None:
        self._counts[name] += amount
        self.on_change()

    def executed(self, rows: int, compute: Compute, times: int = 1) -> None:
        noted = self._executed[rows]
        noted += [compute] * times
        if len(noted) >= MAX_NOTED:
            self._add_up_executed()
        self.on_change()

    def step_weight(self) -> int:
        """For how many of an ensemble's runs the next one's steps are timed. Under heavy traffic, most are not."""
        self._runs = runs = self._runs + 1
        return 1 if runs <= ALL_TIMED_RUNS else 0 if runs % TIMED_EVERY else TIMED_EVERY

    def stepped(self, index: int, called_ns: int, compute: Compute, weight: int) -> None:
        """Count an answer from one of an ensemble's steps."""
        totals = self._steps.get(index) or self._steps.setdefault(index, [0, 0, 0])
        totals[0] += weight
        totals[1] += weight * (time.monotonic_ns() - called_ns)
        totals[2] += weight * (compute.input_ns + compute.infer_ns + compute.output_ns)

    def failed(self, error: InferError, total_ns: int, reason: str) -> None:
        self._counts[counters.failures("CANCELED" if error.code is Code.CANCELLED else reason)] += 1
        self._counts[counters.FAIL_NS] += total_ns
        self.on_change()

    def looked_up(self, outcome: str, arrived_ns: int, queued_ns: int) -> None:
        """A hit is a success, but no inference."""
        spent_ns = time.monotonic_ns() - arrived_ns
        self._counts[outcome] += 1
        self._counts[counters.phase_ns(outcome)] += spent_ns
        if outcome == counters.CACHE_HIT:
            self.succeeded([arrived_ns - queued_ns], 0, arrived_ns, _FROM_CACHE)
        self.on_change()

    def responded(self, index: int, since_arrival_ns: int) -> None:
        if not index:
            bound_ms = next(bound for bound in counters.FIRST_RESPONSE_BOUNDS_MS if since_arrival_ns <= bound * 1e6)
            self._counts[counters.first_response(bound_ms)] += 1
            self._counts[counters.FIRST_RESPONSE_NS] += since_arrival_ns
            self.on_change()

    def take(self) -> dict[str, int]:
        """What has been counted since the last call."""
        self._add_up_answered()
        self._add_up_executed()
        counts, self._counts = self._counts, defaultdict(int)
        steps, self._steps, self._runs = self._steps, {}, 0
        for index, totals in steps.items():
            for measure, total in zip(counters.STEP_MEASURES, totals, strict=True):
                counts[counters.of_step(index, measure)] = total
        return counts

    def _add_up_answered(self) -> None:
        counts, batches, self._answered = self._counts, self._answered, []
        sizes, sent_ns = list(map(len, _each("sent", batches))), sum(map(sum, _each("sent", batches)))

        def per_request(field: str) -> int:
            return sum(map(mul, _each(field, batches), sizes))

        counts[counters.SUCCESS] += sum(sizes)
        counts[counters.ROWS] += sum(_each("rows", batches))
        counts[counters.SUCCESS_NS] += per_request("ended_ns") - sent_ns
        counts[counters.QUEUE_NS] += per_request("started_ns") - sent_ns
        for phase, field in zip(counters.PHASES, Compute.__struct_fields__, strict=True):
            counts[counters.phase_ns(phase)] += per_request(f"compute.{field}")
        if batches:
            counts[LATEST] = (time.time_ns() - time.monotonic_ns() + batches[-1].ended_ns) // 1_000_000
            for name, count in bin_stage_times(batches, sizes).items():
                counts[name] += count
        for batch in batches if self._summarises else ():
            if batch.compute is not _FROM_CACHE:
                self._summarise(batch)

    def _summarise(self, batch: Answered) -> None:
        phases = batch.compute.input_ns, batch.compute.infer_ns, batch.compute.output_ns
        for sent_ns in batch.sent:
            times = batch.ended_ns - sent_ns, batch.started_ns - sent_ns, *phases
            for measure, ns in zip(counters.SUMMARIES, times, strict=True):
                self._counts[counters.in_bucket(measure, ns)] += 1

    def _add_up_executed(self) -> None:
        while self._executed:
            rows, noted = self._executed.popitem()
            self._counts[counters.of_batches(rows, "count")] += len(noted)
            for phase, field in zip(counters.PHASES, Compute.__struct_fields__, strict=True):
                self._counts[counters.of_batches(rows, phase)] += sum(_each(field, noted))


def _each(field: str, records: Iterable[object]) -> Iterator[Any]:
    return map(attrgetter(field), records)

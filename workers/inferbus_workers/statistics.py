"""Counts what each model version does, until the counts are handed to the registry."""

import time
from collections import defaultdict
from collections.abc import Callable

from inferbus import counters
from inferbus.errors import Code, InferError
from inferbus.messages import Compute
from inferbus.registry.records import LATEST

_SUCCESS_COUNTERS = (
    counters.SUCCESS,
    counters.ROWS,
    counters.SUCCESS_NS,
    counters.QUEUE_NS,
    *map(counters.phase_ns, counters.PHASES),
)


class Statistics:
    def __init__(self, on_change: Callable[[], None], summarises: bool) -> None:
        self.summarises = summarises
        self.on_change = on_change
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._successes = [0] * len(_SUCCESS_COUNTERS)
        self._batches: dict[int, list[int]] = {}  # by rows: how many, then the time in each phase

    def succeeded(self, requests: int, rows: int, total_ns: int, queue_ns: int, compute: Compute) -> None:
        """Count the requests of one batch. `rows` and the first two times are their sums."""
        totals = self._successes
        totals[0] += requests
        totals[1] += rows
        totals[2] += total_ns
        totals[3] += queue_ns
        totals[4] += compute.input_ns * requests
        totals[5] += compute.infer_ns * requests
        totals[6] += compute.output_ns * requests
        self._counts[LATEST] = time.time_ns() // 1_000_000

    def executed(self, rows: int, compute: Compute) -> None:
        totals = self._batches.get(rows) or self._batches.setdefault(rows, [0, 0, 0, 0])
        totals[0] += 1
        totals[1] += compute.input_ns
        totals[2] += compute.infer_ns
        totals[3] += compute.output_ns
        self.on_change()

    def failed(self, error: InferError, total_ns: int, reason: str) -> None:
        self._counts[counters.failures("CANCELED" if error.code is Code.CANCELLED else reason)] += 1
        self._counts[counters.FAIL_NS] += total_ns
        self.on_change()

    def observe(self, sent_ns: int, started_ns: int, compute: Compute) -> None:
        """Count one request's times for the latency summaries."""
        times = (
            time.monotonic_ns() - sent_ns,
            started_ns - sent_ns,
            compute.input_ns,
            compute.infer_ns,
            compute.output_ns,
        )
        for measure, ns in zip(counters.SUMMARIES, times, strict=True):
            self._counts[counters.in_bucket(measure, ns)] += 1

    def looked_up(self, outcome: str, arrived_ns: int, queued_ns: int) -> None:
        """A hit is a success, but no inference."""
        spent_ns = time.monotonic_ns() - arrived_ns
        self._counts[outcome] += 1
        self._counts[counters.phase_ns(outcome)] += spent_ns
        if outcome == counters.CACHE_HIT:
            self.succeeded(1, 0, queued_ns + spent_ns, queued_ns, Compute())
        self.on_change()

    def responded(self, index: int, since_arrival_ns: int) -> None:
        if not index:
            bound_ms = next(bound for bound in counters.FIRST_RESPONSE_BOUNDS_MS if since_arrival_ns <= bound * 1e6)
            self._counts[counters.first_response(bound_ms)] += 1
            self._counts[counters.FIRST_RESPONSE_NS] += since_arrival_ns
            self.on_change()

    def take(self) -> dict[str, int]:
        """What has been counted since the last call."""
        counts, self._counts = self._counts, defaultdict(int)
        counts.update(zip(_SUCCESS_COUNTERS, self._successes, strict=True))
        self._successes = [0] * len(_SUCCESS_COUNTERS)
        batches, self._batches = self._batches, {}
        for rows, totals in batches.items():
            for measure, total in zip(("count", *counters.PHASES), totals, strict=True):
                counts[counters.of_batches(rows, measure)] = total
        return counts

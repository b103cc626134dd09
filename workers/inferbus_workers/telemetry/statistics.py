"""Counts what each model version does, until the counts are handed to the registry."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from inferbus.protocol import counters
from inferbus.protocol.messages import Compute
from inferbus.registry.records import LATEST
from inferbus.system.errors import Code, InferError
from inferbus_workers.telemetry.stage_times import StageTimes

ALL_TIMED_RUNS, TIMED_EVERY = 52, 13  # between two takes; a prime, so as not to fall in with batches

_SUCCESS_COUNTERS = (
    counters.SUCCESS,
    counters.ROWS,
    counters.SUCCESS_NS,
    counters.QUEUE_NS,
    *map(counters.phase_ns, counters.PHASES),
)
_FROM_CACHE = Compute()


class Statistics:
    def __init__(self, on_change: Callable[[], None], summarises: bool) -> None:
        self._summarises = summarises
        self._times = StageTimes()
        self.on_change = on_change
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._successes = [0] * len(_SUCCESS_COUNTERS)
        self._succeeded_at_ns = self._runs = 0
        self._batches: dict[int, list[int]] = {}  # by rows: how many, then the time in each phase
        self._steps: dict[int, list[int]] = {}  # by index: the step measures

    def succeeded(self, sent: Sequence[int], rows: int, started_ns: int, compute: Compute) -> None:
        """Count the requests of one batch, given when each was sent."""
        totals, now_ns, requests, sum_ns = self._successes, time.monotonic_ns(), len(sent), sum(sent)
        totals[0] += requests
        totals[1] += rows
        totals[2] += now_ns * requests - sum_ns
        totals[3] += started_ns * requests - sum_ns
        totals[4] += compute.input_ns * requests
        totals[5] += compute.infer_ns * requests
        totals[6] += compute.output_ns * requests
        self._succeeded_at_ns = now_ns
        self._times.note(sent, started_ns, now_ns, compute)
        if self._summarises and compute is not _FROM_CACHE:
            for sent_ns in sent:
                self._observe(sent_ns, started_ns, compute)

    def count(self, name: str, amount: int = 1) -> None:
        self._counts[name] += amount
        self.on_change()

    def executed(self, rows: int, compute: Compute, times: int = 1) -> None:
        totals = self._batches.get(rows) or self._batches.setdefault(rows, [0, 0, 0, 0])
        totals[0] += times
        totals[1] += compute.input_ns * times
        totals[2] += compute.infer_ns * times
        totals[3] += compute.output_ns * times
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

    def _observe(self, sent_ns: int, started_ns: int, compute: Compute) -> None:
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
        counts, self._counts = self._counts, defaultdict(int)
        if self._successes[0]:
            counts[LATEST] = (time.time_ns() - time.monotonic_ns() + self._succeeded_at_ns) // 1_000_000
            counts.update(self._times.take())
        counts.update(zip(_SUCCESS_COUNTERS, self._successes, strict=True))
        self._successes = [0] * len(_SUCCESS_COUNTERS)
        batches, self._batches = self._batches, {}
        for rows, totals in batches.items():
            for measure, total in zip(("count", *counters.PHASES), totals, strict=True):
                counts[counters.of_batches(rows, measure)] = total
        steps, self._steps, self._runs = self._steps, {}, 0
        for index, totals in steps.items():
            for measure, total in zip(counters.STEP_MEASURES, totals, strict=True):
                counts[counters.of_step(index, measure)] = total
        return counts

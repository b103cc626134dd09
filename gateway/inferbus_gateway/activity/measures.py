"""Turns counters that only grow into the last minute's rates, means and percentiles. No I/O."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inferbus.protocol import counters
from inferbus.registry.records import Counts
from inferbus_gateway.core import statistics
from inferbus_gateway.core.statistics import VersionCounts

WINDOW_S = 60
READ_EVERY_S = 10

Key = tuple[str, int]  # a model and a version


class Reading(NamedTuple):
    at_s: float
    counts: Counts
    configs: Mapping[Key, dict[str, Any]]  # of the versions that are served


class Recent(NamedTuple):
    secs: float
    counts: VersionCounts


class Window:
    def __init__(self) -> None:
        self._readings = collections.deque[Reading]()

    def keep(self, reading: Reading) -> None:
        readings = self._readings
        readings.append(reading)
        while len(readings) > 1 and readings[1].at_s <= reading.at_s - WINDOW_S:
            readings.popleft()

    def until(self, now: Reading) -> dict[Key, Recent]:
        """What a version did under an earlier config is left out, so that a fix is not blamed for it."""
        starts = {key: self._start_for(key, now) for key in now.configs}
        recent = {key: Recent(now.at_s - start.at_s, collections.Counter()) for key, start in starts.items()}
        for counter, value in now.counts.items():
            key = counter.model, counter.version
            if key in starts and (gained := value - starts[key].counts.get(counter, 0)) > 0:
                recent[key].counts[counter.name] = gained
        return recent

    def _start_for(self, key: Key, now: Reading) -> Reading:
        start, config = now, now.configs[key]
        for reading in reversed(self._readings):
            if reading.configs.get(key, config) != config:
                break
            start = reading
        return start


@dataclass(frozen=True)
class StepTime:
    """Means over the calls that one ensemble made. Waiting includes the way to the step's worker and back."""

    model: str
    version: int | None
    calls: int
    waiting_ms: float
    running_ms: float


@dataclass(frozen=True)
class Activity:
    model: str
    version: int
    secs: float = 0
    answered: int = 0
    failed: int = 0  # without those that their callers cancelled
    rejected: int = 0  # of the failed, by a queue's limits
    cache_hits: int = 0
    restarts: int = 0
    mean_ms: float = 0
    queue_ms: float = 0
    compute_ms: float = 0
    p50_ms: float = 0
    p99_ms: float = 0
    batches: int = 0
    mean_rows: float = 0
    batches_by_rows: dict[int, int] = field(default_factory=dict)
    unlike_shapes: int = 0  # batches that left requests of another shape waiting
    steps: Sequence[StepTime] = ()


def measure(model: str, version: int, config: dict[str, Any], recent: Recent) -> Activity:
    secs, counts = recent
    answered, bins = counts[counters.SUCCESS], counters.bins(counts, "request")
    sizes = {rows: counts[counters.of_batches(rows, "count")] for rows in statistics.batch_sizes(counts)}
    batches = sum(sizes.values())
    steps = config.get("ensemble_scheduling", {}).get("step", [])
    return Activity(
        model,
        version,
        secs=round(secs, 3),
        answered=answered,
        failed=failures(counts),
        rejected=counts[counters.failures("REJECTED")],
        cache_hits=counts[counters.CACHE_HIT],
        restarts=counts[counters.RESTARTS],
        mean_ms=_mean_ms(counts[counters.SUCCESS_NS], answered),
        queue_ms=_mean_ms(counts[counters.QUEUE_NS], answered),
        compute_ms=_mean_ms(sum(counts[counters.phase_ns(phase)] for phase in counters.PHASES), answered),
        p50_ms=_percentile_ms(bins, 0.5),
        p99_ms=_percentile_ms(bins, 0.99),
        batches=batches,
        mean_rows=sum(rows * count for rows, count in sizes.items()) / max(batches, 1),
        batches_by_rows=sizes,
        unlike_shapes=counts[counters.UNLIKE_SHAPES],
        steps=[_step_time(index, step, counts) for index, step in enumerate(steps)],
    )


def failures(counts: VersionCounts) -> int:
    return sum(counts[name] for name in counters.FAULTS)


def _step_time(index: int, step: dict[str, Any], counts: VersionCounts) -> StepTime:
    calls, whole_ns, compute_ns = (counts[counters.of_step(index, each)] for each in counters.STEP_MEASURES)
    running_ns = min(compute_ns, whole_ns)  # an inner ensemble adds up steps that ran side by side
    version = step["model_version"] if step["model_version"] >= 0 else None
    return StepTime(
        step["model_name"], version, calls, _mean_ms(whole_ns - running_ns, calls), _mean_ms(running_ns, calls)
    )


def _mean_ms(total_ns: int, count: int) -> float:
    return round(total_ns / count / 1e6, 4) if count else 0


def _percentile_ms(bins: Sequence[tuple[float, int]], share: float) -> float:
    """A bin runs from half its bound, and its times are taken to be spread evenly."""
    rank = share * sum(count for _, count in bins)
    for bound_s, count in bins:
        if 0 < rank <= count:
            return round(bound_s * (1 + rank / count) / 2 * 1000, 4)
        rank -= count
    return 0

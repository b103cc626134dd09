"""The registry's counters, in the layout of Triton's statistics extension."""

import collections
from collections.abc import Mapping
from typing import Any, TypedDict

from inferbus.protocol import counters
from inferbus.registry.records import LATEST, Counts

VersionCounts = collections.Counter[str]


class Duration(TypedDict):
    count: int
    ns: int


class BatchStatistics(TypedDict):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class VersionStatistics(TypedDict):
    name: str
    version: str
    last_inference: int
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]
    response_stats: dict[str, Any]
    batch_stats: list[BatchStatistics]
    memory_usage: list[Any]


class Statistics(TypedDict):
    model_stats: list[VersionStatistics]


def by_version(counts: Counts) -> Mapping[tuple[str, int], VersionCounts]:
    """Anything that has not been counted reads as zero."""
    grouped: dict[tuple[str, int], VersionCounts] = collections.defaultdict(collections.Counter)
    for (model, version, name), value in counts.items():
        grouped[model, version][name] = value
    return grouped


def batch_sizes(counts: VersionCounts) -> list[int]:
    return sorted({rows for name in counts if (rows := counters.batch_rows(name)) is not None})


def executions(counts: VersionCounts) -> int:
    return sum(counts[counters.of_batches(rows, "count")] for rows in batch_sizes(counts))


def describe(model: str, version: int, counts: VersionCounts) -> VersionStatistics:
    successes = counts[counters.SUCCESS]
    computed = successes - counts[counters.CACHE_HIT]
    failures = sum(counts[counters.failures(reason)] for reason in counters.FAILURE_REASONS)
    return {
        "name": model,
        "version": str(version),
        "last_inference": counts[LATEST],
        "inference_count": counts[counters.ROWS],
        "execution_count": executions(counts),
        "inference_stats": {
            "success": _duration(successes, counts[counters.SUCCESS_NS]),
            "fail": _duration(failures, counts[counters.FAIL_NS]),
            "queue": _duration(successes, counts[counters.QUEUE_NS]),
            **{phase: _duration(computed, counts[counters.phase_ns(phase)]) for phase in counters.PHASES},
            **{
                outcome: _duration(counts[outcome], counts[counters.phase_ns(outcome)])
                for outcome in (counters.CACHE_HIT, counters.CACHE_MISS)
            },
        },
        "response_stats": {},
        "batch_stats": [_describe_batches(rows, counts) for rows in batch_sizes(counts)],
        "memory_usage": [],
    }


def _describe_batches(rows: int, counts: VersionCounts) -> BatchStatistics:
    batches = counts[counters.of_batches(rows, "count")]
    before, during, after = (_duration(batches, counts[counters.of_batches(rows, phase)]) for phase in counters.PHASES)
    return {"batch_size": rows, "compute_input": before, "compute_infer": during, "compute_output": after}


def _duration(count: int, ns: int) -> Duration:
    return {"count": count, "ns": ns}

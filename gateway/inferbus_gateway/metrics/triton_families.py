"""Triton's counters and gauges, for each model version and for the host."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import psutil
from prometheus_client import Metric

from inferbus.bus.base import Depth
from inferbus.protocol import counters
from inferbus.registry.records import WAITING, ModelRecord
from inferbus_gateway.core import statistics
from inferbus_gateway.core.statistics import VersionCounts
from inferbus_gateway.metrics.series import Series, family_of

_Counters = dict[str, tuple[str, Callable[[VersionCounts], int]]]


def _plain(name: str) -> Callable[[VersionCounts], int]:
    return lambda counts: counts[name]


def _microseconds(name: str) -> Callable[[VersionCounts], int]:
    return lambda counts: counts[name] // 1000


_COUNTS: _Counters = {
    "nv_inference_request_success": ("Requests answered", _plain(counters.SUCCESS)),
    "nv_inference_count": ("Rows inferred", _plain(counters.ROWS)),
    "nv_inference_exec_count": ("Batches executed", statistics.executions),
}
_DURATIONS: _Counters = {
    "nv_inference_request_duration_us": (
        "Time that requests spent in queues and workers",
        _microseconds(counters.SUCCESS_NS),
    ),
    "nv_inference_queue_duration_us": ("Time that requests waited to run", _microseconds(counters.QUEUE_NS)),
    **{
        f"nv_inference_{phase}_duration_us": (f"Time spent in {phase}", _microseconds(counters.phase_ns(phase)))
        for phase in counters.PHASES
    },
}
_CACHE: _Counters = {
    "nv_cache_num_hits_per_model": ("Requests answered from the cache", _plain(counters.CACHE_HIT)),
    "nv_cache_num_misses_per_model": ("Requests not found in the cache", _plain(counters.CACHE_MISS)),
    "nv_cache_hit_duration_per_model": ("Time spent on hits", _microseconds(counters.phase_ns(counters.CACHE_HIT))),
    "nv_cache_miss_duration_per_model": ("Time spent on misses", _microseconds(counters.phase_ns(counters.CACHE_MISS))),
}


def model_families(series: Sequence[Series], with_durations: bool) -> Iterator[Metric]:
    cached = [each for each in series if each.record.config.get("response_cache", {}).get("enable")]
    for table, chosen in ((_COUNTS | (_DURATIONS if with_durations else {}), series), (_CACHE, cached)):
        for name, (description, read) in table.items():
            yield family_of(name, description, "counter", [(each.labels, read(each.counts)) for each in chosen])
    failures = [
        (each.labels | {"reason": reason}, each.counts[counters.failures(reason)])
        for each in series
        for reason in counters.FAILURE_REASONS
    ]
    yield family_of("nv_inference_request_failure", "Requests that failed", "counter", failures)
    loads = [(each.labels, each.record.load_s) for each in series]
    yield family_of("nv_model_load_duration_secs", "Time that a version took to load", "gauge", loads)


def pending_family(series: Sequence[Series], models: Mapping[str, ModelRecord], depths: Mapping[str, Depth]) -> Metric:
    # A queued request has no version yet, and most go to the default.
    queueds = {(name, models[name].default): depth.waiting for name, depth in depths.items() if name in models}
    pending = [(each.labels, each.counts[WAITING] + queueds.get((each.model, each.version), 0)) for each in series]
    return family_of("nv_inference_pending_request_count", "Requests that wait to run", "gauge", pending)


def host_families() -> Iterator[Metric]:
    memory = psutil.virtual_memory()
    for name, description, value in (
        ("nv_cpu_utilization", "Share of this host's CPU time in use", psutil.cpu_percent() / 100),
        ("nv_cpu_memory_total_bytes", "This host's memory", memory.total),
        ("nv_cpu_memory_used_bytes", "This host's memory in use", memory.total - memory.available),
    ):
        yield family_of(name, description, "gauge", [({}, value)])

"""The page that Prometheus reads."""

import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass

import psutil
from prometheus_client import Metric, generate_latest

from inferbus import counters
from inferbus.bus.base import Depth
from inferbus.errors import InferError
from inferbus.registry.records import WAITING
from inferbus_gateway import statistics
from inferbus_gateway.descriptions import is_decoupled
from inferbus_gateway.fleet.drift import Json, drift_of_versions
from inferbus_gateway.metrics.custom import custom_families
from inferbus_gateway.metrics.drift import drift_families
from inferbus_gateway.metrics.figures import Figures
from inferbus_gateway.metrics.latencies import Summaries, first_response_family
from inferbus_gateway.metrics.own import own_families
from inferbus_gateway.metrics.queues import queue_families, read_depths
from inferbus_gateway.metrics.series import Series, family_of
from inferbus_gateway.metrics.usage import usage_families
from inferbus_gateway.service import Service
from inferbus_gateway.statistics import VersionCounts

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
EXPORTER_LEASE_S = 150  # longer than any usual scrape interval

_ROLE = "metrics"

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


@dataclass(frozen=True)
class MetricsOptions:
    host: bool = True
    counter_latencies: bool = True
    histogram_latencies: bool = False
    quantiles: tuple[float, ...] = ()  # none turns the summaries off


@dataclass
class _Families:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    def __init__(
        self, service: Service, holder: str, options: MetricsOptions, read_figures: Callable[[], Awaitable[Figures]]
    ) -> None:
        """`holder` tells this gateway from the others, and should survive its restart."""
        self._service = service
        self._holder = holder
        self._options = options
        self._read_figures = read_figures
        self._exports_fleet = True
        self._counts: Mapping[tuple[str, int], VersionCounts] = statistics.by_version({})
        self._custom: list[str] = []
        self._drifts: list[Json] = []
        self._summaries = Summaries(options.quantiles, time.monotonic)
        psutil.cpu_percent()  # each reading covers the time since the last

    async def render(self) -> bytes:
        registry = self._service.registry
        with contextlib.suppress(InferError):  # with Redis away, the last figures stand
            # The counters are the whole fleet's, so a sum over gateways is right only if one exports them.
            self._exports_fleet = await registry.claim(_ROLE, self._holder, EXPORTER_LEASE_S)
            self._counts = statistics.by_version(await registry.counts())
            self._custom = await registry.metrics()
            self._drifts = await drift_of_versions(registry)
        families = list(_host_families()) if self._options.host else []
        families += usage_families(figures := await self._read_figures())
        if self._exports_fleet:
            depths, series = await read_depths(self._service), self._series()
            families += [*self._model_families(series), self._pending_family(series, depths)]
            families += own_families(series, registry.catalog)
            families += drift_families(series, self._drifts)
            families += await queue_families(self._service, depths, figures.wants_a_worker)
            families += custom_families(self._custom, taken={family.name for family in families})
        return _exposition(families)

    async def resign(self) -> None:
        with contextlib.suppress(InferError):
            await self._service.registry.claim(_ROLE, self._holder, 0.001)

    def _series(self) -> list[Series]:
        models = self._service.registry.catalog.models
        keys = self._service.served_versions()
        return [Series(*key, models[key[0]].versions[key[1]], self._counts[key]) for key in keys]

    def _model_families(self, series: list[Series]) -> Iterator[Metric]:
        cached = [each for each in series if each.record.config.get("response_cache", {}).get("enable")]
        for table, chosen in (
            (_COUNTS | (_DURATIONS if self._options.counter_latencies else {}), series),
            (_CACHE, cached),
        ):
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
        if self._options.quantiles:
            yield from self._summaries.families(series)
        if self._options.histogram_latencies:
            yield first_response_family([each for each in series if is_decoupled(each.record.config)])

    def _pending_family(self, series: list[Series], depths: Mapping[str, Depth]) -> Metric:
        # A queued request has no version yet, and most go to the default.
        models = self._service.registry.catalog.models
        backlogs = {(name, models[name].default): depth.waiting for name, depth in depths.items() if name in models}
        pending = [(each.labels, each.counts[WAITING] + backlogs.get((each.model, each.version), 0)) for each in series]
        return family_of("nv_inference_pending_request_count", "Requests that wait to run", "gauge", pending)


def _host_families() -> Iterator[Metric]:
    memory = psutil.virtual_memory()
    for name, description, value in (
        ("nv_cpu_utilization", "Share of this host's CPU time in use", psutil.cpu_percent() / 100),
        ("nv_cpu_memory_total_bytes", "This host's memory", memory.total),
        ("nv_cpu_memory_used_bytes", "This host's memory in use", memory.total - memory.available),
    ):
        yield family_of(name, description, "gauge", [({}, value)])


def _exposition(families: list[Metric]) -> bytes:
    """The library would add _total to the name of a counter, and dashboards know these without it."""
    counter_names = {family.name.encode() for family in families if family.type == "counter"}
    for family in families:
        family.type = family.type.replace("counter", "gauge")
    return re.sub(
        rb"(?m)^(# TYPE (\S+)) gauge$",
        lambda line: line[1] + b" counter" if line[2] in counter_names else line[0],
        generate_latest(_Families([family for family in families if family.samples])),
    )

"""Prometheus metrics under Triton's names."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import psutil
from prometheus_client import Metric, generate_latest

from inferbus import counters
from inferbus.errors import InferError
from inferbus.registry.records import WAITING
from inferbus_gateway import statistics
from inferbus_gateway.service import Service
from inferbus_gateway.statistics import VersionCounts

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
EXPORTER_LEASE_S = 150  # longer than any usual scrape interval

_ROLE = "metrics"


def _microseconds(name: str) -> Callable[[VersionCounts], int]:
    return lambda counts: counts[name] // 1000


_COUNTERS: dict[str, tuple[str, Callable[[VersionCounts], int]]] = {
    "nv_inference_request_success": ("Requests answered", lambda counts: counts[counters.SUCCESS]),
    "nv_inference_count": ("Rows inferred", lambda counts: counts[counters.ROWS]),
    "nv_inference_exec_count": ("Batches executed", statistics.executions),
    "nv_inference_request_duration_us": ("Time that requests spent in workers", _microseconds(counters.SUCCESS_NS)),
    "nv_inference_queue_duration_us": ("Time that requests waited in workers", _microseconds(counters.QUEUE_NS)),
    **{
        f"nv_inference_{phase}_duration_us": (f"Time spent in {phase}", _microseconds(counters.phase_ns(phase)))
        for phase in counters.PHASES
    },
}
_FAILURES = "nv_inference_request_failure"


@dataclass
class _Families:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    def __init__(self, service: Service, holder: str) -> None:
        """`holder` tells this gateway from the others, and should survive its restart."""
        self._service = service
        self._holder = holder
        self._exports_fleet = True
        self._counts: Mapping[tuple[str, int], VersionCounts] = statistics.by_version({})
        psutil.cpu_percent()  # each reading covers the time since the last

    async def render(self) -> bytes:
        registry = self._service.registry
        with contextlib.suppress(InferError):  # with Redis away, the last figures stand
            # The counters are the whole fleet's, so a sum over gateways is right only if one exports them.
            self._exports_fleet = await registry.claim(_ROLE, self._holder, EXPORTER_LEASE_S)
            self._counts = statistics.by_version(await registry.counts())
        families = list(_host_families())
        if self._exports_fleet:
            families += [*self._counter_families(), await self._pending_family()]
        page = generate_latest(_Families(families))
        # The library would add _total to the name of a counter, and dashboards know these without it.
        for name in (*_COUNTERS, _FAILURES):
            page = page.replace(f"\n# TYPE {name} gauge\n".encode(), f"\n# TYPE {name} counter\n".encode())
        return page

    async def resign(self) -> None:
        with contextlib.suppress(InferError):
            await self._service.registry.claim(_ROLE, self._holder, 0.001)

    def _counter_families(self) -> Iterator[Metric]:
        versions = self._service.served_versions()
        for name, (description, read) in _COUNTERS.items():
            family = Metric(name, description, "gauge")
            for key in versions:
                family.add_sample(name, _labels(*key), read(self._counts[key]))
            yield family
        family = Metric(_FAILURES, "Requests that failed", "gauge")
        for key in versions:
            for reason in counters.FAILURE_REASONS:
                count = self._counts[key][counters.failures(reason)]
                family.add_sample(_FAILURES, _labels(*key) | {"reason": reason}, count)
        yield family

    async def _pending_family(self) -> Metric:
        versions = self._service.served_versions()
        latest = dict(versions)  # a queued request has no version yet, and most go to the highest
        backlogs = dict(zip(latest.items(), await asyncio.gather(*map(self._service.bus.backlog, latest)), strict=True))
        family = Metric("nv_inference_pending_request_count", "Requests that wait to run", "gauge")
        for key in versions:
            family.add_sample(family.name, _labels(*key), self._counts[key][WAITING] + backlogs.get(key, 0))
        return family


def _host_families() -> Iterator[Metric]:
    memory = psutil.virtual_memory()
    for name, description, value in (
        ("nv_cpu_utilization", "Share of this host's CPU time in use", psutil.cpu_percent() / 100),
        ("nv_cpu_memory_total_bytes", "This host's memory", memory.total),
        ("nv_cpu_memory_used_bytes", "This host's memory in use", memory.total - memory.available),
    ):
        family = Metric(name, description, "gauge")
        family.add_sample(name, {}, value)
        yield family


def _labels(model: str, version: int) -> dict[str, str]:
    return {"model": model, "version": str(version)}

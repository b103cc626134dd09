"""Gathers what goes on the page that Prometheus reads."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import TYPE_CHECKING

import psutil

from inferbus.system.errors import InferError
from inferbus_gateway.core.service import Service
from inferbus_gateway.fleet.drift import drift_of_versions
from inferbus_gateway.metrics.process_stats import ProcessStats
from inferbus_gateway.metrics.reading import FleetReading, MetricsOptions

if TYPE_CHECKING:
    from inferbus_gateway.metrics.writer import Writer

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
EXPORTER_LEASE_S = 150  # longer than any usual scrape interval

_ROLE = "metrics"


class Metrics:
    def __init__(
        self,
        service: Service,
        holder: str,
        options: MetricsOptions,
        read_stats: Callable[[], Awaitable[ProcessStats]],
    ) -> None:
        """`holder` tells this gateway from the others, and should survive its restart."""
        self._service = service
        self._holder = holder
        self._options = options
        self._read_stats = read_stats
        self._exports_fleet = True
        self._fleet = FleetReading()
        psutil.cpu_percent()  # each reading covers the time since the last

    async def render(self) -> bytes:
        await self._read_registry()
        if self._exports_fleet:
            await self._read_queues()
        return self._writer.write(await self._read_stats(), self._fleet if self._exports_fleet else None)

    async def release_lease(self) -> None:
        with contextlib.suppress(InferError):
            await self._service.registry.claim(_ROLE, self._holder, 0.001)

    @cached_property
    def _writer(self) -> "Writer":
        from inferbus_gateway.metrics.writer import Writer  # Prometheus's library waits for the first scrape

        return Writer(self._service.descriptions, self._options)

    async def _read_registry(self) -> None:
        registry, fleet = self._service.registry, self._fleet
        with contextlib.suppress(InferError):  # with Redis away, the last figures stand
            # The counters are the whole fleet's, so a sum over gateways is right only if one exports them.
            self._exports_fleet = await registry.claim(_ROLE, self._holder, EXPORTER_LEASE_S)
            fleet.counts = await registry.counts()
            fleet.custom = await registry.metrics()
            fleet.drifts = await drift_of_versions(registry)

    async def _read_queues(self) -> None:
        service, rows = self._service, {}
        names = [name for name, model in service.registry.catalog.models.items() if model.pulling]
        self._fleet.depths = dict(zip(names, await asyncio.gather(*map(service.bus.depth, names)), strict=True))
        with contextlib.suppress(InferError):
            rows = await service.job_rows_waiting()
        self._fleet.job_rows = rows

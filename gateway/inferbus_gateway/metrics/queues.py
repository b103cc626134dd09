"""How much waits for each model. An autoscaler needs these while there is no worker to report anything."""

import asyncio
import contextlib
from collections.abc import Mapping

from prometheus_client import Metric

from inferbus.bus.base import Depth
from inferbus.errors import InferError
from inferbus_gateway.metrics.series import family_of
from inferbus_gateway.service import Service


async def read_depths(service: Service) -> dict[str, Depth]:
    names = [name for name, model in service.registry.catalog.models.items() if model.pulling]
    return dict(zip(names, await asyncio.gather(*map(service.bus.depth, names)), strict=True))


async def queue_families(service: Service, found: Mapping[str, Depth], wants_a_worker: bool) -> list[Metric]:
    depths = {name: depth.waiting + depth.taken for name, depth in found.items()}
    if wants_a_worker:
        depths[""] = 1
    rows = dict.fromkeys(found, 0)
    with contextlib.suppress(InferError):
        rows |= await service.job_rows_waiting()
    ages = {name: depth.oldest_s for name, depth in found.items()}
    return [
        family_of(name, description, "gauge", [({"model": model}, value) for model, value in values.items()])
        for name, description, values in (
            ("inferbus_queue_depth", "Requests that wait or run", depths),
            ("inferbus_queue_age_seconds", "Age of the oldest request in the queue", ages),
            ("inferbus_job_rows_waiting", "Rows of jobs that have no answer yet", rows),
        )
    ]

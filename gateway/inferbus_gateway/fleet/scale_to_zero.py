"""Lets the workers scale to zero: remembers their models, and keeps those models' queues open meanwhile."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from inferbus.bus.base import Bus, Consumer
from inferbus.registry.base import Registry
from inferbus.registry.catalog import PARKED_PREFIX, Catalog
from inferbus.registry.records import ModelRecord, Parked, State, VersionRecord
from inferbus.system import tasks
from inferbus.system.errors import InferError

RETRY_S = 1


@contextlib.asynccontextmanager
async def allowing_scale_to_zero(bus: Bus, registry: Registry, enabled: bool) -> AsyncIterator[None]:
    """Turned off, it forgets what was remembered while it was on."""
    models = _RememberedModels(bus, registry)
    loops = [models.keep_records(), models.keep_queues()] if enabled else [models.forget()]
    running = [tasks.spawn(loop) for loop in loops]
    try:
        yield
    finally:
        await tasks.end_loops(*running)


def to_remember(catalog: Catalog) -> dict[str, Parked]:
    """A model is forgotten once the workers of its kind have all started without it, or have unloaded it."""
    started = sorted((worker for worker in catalog.workers if worker.started), key=lambda worker: worker.id)
    remembered = {}
    for name, parked in catalog.parked.items():
        alike = [worker for worker in catalog.workers if worker.labels == parked.labels]
        if not alike or any(worker.may_yet_serve(name) for worker in alike):
            remembered[name] = parked
    for worker in started:
        for name, record in worker.models.items():
            if record.staying:
                remembered[name] = Parked(labels=worker.labels, model=_asleep(record))
    return remembered


class _RememberedModels:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus = bus
        self._registry = registry

    async def keep_records(self) -> None:
        stored: Catalog | None = None
        async for catalog in self._catalogs():
            if catalog is stored:  # it is offered every second, and comparing every model's config is costly
                continue
            remembered = to_remember(catalog)
            with contextlib.suppress(InferError):
                for name in remembered.keys() | catalog.parked.keys():
                    if (parked := remembered.get(name)) != catalog.parked.get(name):
                        text = parked.model_dump_json() if parked else None
                        await self._registry.put_order(PARKED_PREFIX + name, text)
                stored = catalog

    async def keep_queues(self) -> None:
        """A consumer that takes nothing tells every caller that its request will still be served."""
        standing_in: dict[str, Consumer] = {}
        async for catalog in self._catalogs():
            parked = {name for name, model in catalog.models.items() if model.parked}
            for name in standing_in.keys() - parked:
                await standing_in.pop(name).drain()
            for name in parked - standing_in.keys():
                standing_in[name] = await self._bus.consume(name, 0, lambda _delivery: None)

    async def forget(self) -> None:
        async for catalog in self._catalogs():
            if catalog.workers:
                with contextlib.suppress(InferError):
                    for name in catalog.parked:
                        await self._registry.put_order(PARKED_PREFIX + name, None)
                    return

    async def _catalogs(self) -> AsyncIterator[Catalog]:
        changed = asyncio.Event()
        self._registry.on_change.append(changed.set)
        while True:
            changed.clear()
            yield self._registry.catalog
            await tasks.wait_for(changed, RETRY_S)


def _asleep(record: ModelRecord) -> ModelRecord:
    """Without what differs from one worker or moment to the next, so that it is seldom stored again."""
    lasting = {"config", "labels", "keeps_state", "runs_once"}
    versions = {
        number: VersionRecord(state=State.READY, asleep=True, **{key: getattr(version, key) for key in lasting})
        for number, version in record.versions.items()
        if version.config
    }
    return ModelRecord(
        wanted=True, pulling=True, parked=True, versions=versions, default=record.default, newest=record.newest
    )

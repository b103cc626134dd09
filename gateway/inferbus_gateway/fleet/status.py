"""The fleet at a glance: its workers, models and queues, and why anything is not ready."""

import asyncio
from collections.abc import Iterator
from typing import Any, Literal, TypedDict

from inferbus.bus.base import Depth
from inferbus.registry.catalog import Catalog
from inferbus.registry.records import ModelRecord, State, WorkerRecord
from inferbus.system.errors import InferError, quoted
from inferbus_gateway.access.identity import Identity
from inferbus_gateway.core.service import Service

FORMAT: Literal[1] = 1


class Worker(TypedDict):
    id: str
    host: str
    started: bool
    devices: list[dict[str, Any]]
    labels: dict[str, str]
    memory_budget_bytes: int
    memory_bytes: int
    loaded: list[str]
    declined: dict[str, str]


class Version(TypedDict):
    version: int
    state: State
    reason: str
    loaded_on: int


class Queue(TypedDict):
    waiting: int
    taken: int
    oldest_secs: float


class Model(TypedDict):
    name: str
    state: str
    default_version: int | None
    versions: list[Version]
    workers: int
    queue: Queue


class Fleet(TypedDict):
    format: Literal[1]
    ready: bool
    problems: list[str]
    workers: list[Worker]
    models: list[Model]


async def status(service: Service, identity: Identity) -> Fleet:
    """Hosts and devices are shown only to a caller that may see every model."""
    sees_all, away = "*" in identity.models, []
    try:
        await service.registry.refresh()
    except InferError as error:
        away.append(f"{error if sees_all else 'the registry is away'}; this is the last known state")
    catalog = service.registry.catalog
    names = sorted(filter(identity.sees, [*catalog.models, *catalog.orphans]))
    depths = await asyncio.gather(*map(service.bus.depth, names))
    problems = [*service.why_not_ready(), *(problem for name in names for problem in _problems(catalog, name))]
    return {
        "format": FORMAT,
        "ready": service.is_ready(),
        "problems": problems + away,
        "workers": [_worker(worker) for worker in sorted(catalog.workers, key=lambda w: (w.host, w.id)) if sees_all],
        "models": [_model(catalog, name, depth) for name, depth in zip(names, depths, strict=True)],
    }


def _worker(worker: WorkerRecord) -> Worker:
    return {
        "id": worker.id,
        "host": worker.host,
        "started": worker.started,
        "devices": [device.model_dump() for device in worker.devices],
        "labels": worker.labels,
        "memory_budget_bytes": worker.memory_budget_bytes,
        "memory_bytes": sum(each.memory_bytes for model in worker.models.values() for each in model.versions.values()),
        "loaded": sorted(name for name, model in worker.models.items() if model.awake),
        "declined": {name: model.declined for name, model in worker.models.items() if model.declined},
    }


def _model(catalog: Catalog, name: str, depth: Depth) -> Model:
    model = catalog.models.get(name, ModelRecord())
    records = [worker.models[name] for worker in catalog.workers if name in worker.models]
    versions: list[Version] = [
        {
            "version": number,
            "state": version.state,
            "reason": version.reason,
            "loaded_on": sum(r.pulling and number in r.versions and not r.versions[number].asleep for r in records),
        }
        for number, version in model.versions.items()
    ]
    return {
        "name": name,
        "state": _state(model) if name in catalog.models else "no worker",
        "default_version": model.default if model.pulling else None,
        "versions": versions,
        "workers": sum(record.awake for record in records),
        "queue": {"waiting": depth.waiting, "taken": depth.taken, "oldest_secs": round(depth.oldest_s, 3)},
    }


def _state(model: ModelRecord) -> str:
    states = {version.state for version in model.versions.values()}
    if model.parked:
        return "scaled to zero"
    if model.pulling:
        return "restarting" if State.READY not in states else "ready" if model.awake else "on demand"
    if model.reason or model.declined:
        return "failed" if model.reason else "unplaced"
    return "unloading" if State.UNLOADING in states else "loading" if model.wanted else "not loaded"


def _problems(catalog: Catalog, name: str) -> Iterator[str]:
    model, subject = catalog.models.get(name), f"model {quoted(name)}"
    if model is None:
        yield f"{subject}: {catalog.orphans[name]}; start one"
        return
    if model.declined:
        yield f"{subject} fits no worker: {model.declined}"
    elif model.wanted and not (model.pulling or model.reason):
        yield f"{subject} is {_state(model)}"
    hosts: dict[str, list[str]] = {}  # by problem
    for worker in catalog.workers:
        if (record := worker.models.get(name)) and not record.declined:
            reasons = [version.reason for version in record.versions.values() if record.pulling]
            waits = f"it keeps version {record.default} until every worker has the new one" * record.settling
            for reason in dict.fromkeys(filter(None, [record.reason, *reasons, waits])):
                hosts.setdefault(reason, []).append(worker.id)
    for reason, workers in hosts.items():
        yield f"{subject}, on worker {workers[0]}{f' and {len(workers) - 1} more' * (len(workers) > 1)}: {reason}"

"""Pushes models to the fleet, and removes them."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from inferbus.bus.base import ContentStore
from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.registry.records import WorkerRecord
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, SetupError, quoted
from inferbus_workers.repository.folders import layout_of
from inferbus_workers.repository.versions import why_not_servable
from inferbus_workers.sources.manifest import Manifest
from inferbus_workers.sources.pushed import INDEX, PUSH_TURN, TRIAL, Entry, Index, collect, restore, state_of
from inferbus_workers.sources.transfer import STORE_TURN, upload

TIDY_PATIENCE_S = 30  # for workers to follow what no longer depends on them
SPANNING_S = 5  # for an ensemble to find its steps on other workers
_POLL_S = 0.02


class ModelToPush(NamedTuple):
    folder: Path
    listing: Manifest


async def push(
    registry: Registry,
    content: ContentStore,
    models: Mapping[str, ModelToPush],
    advance: Callable[[int], object],
    patience_s: float,
    must_serve: bool,
) -> int:
    """All of them or none. Gives the number of workers that have taken them."""
    async with orders.turn(registry, PUSH_TURN):
        index, trial = await restore(registry, content), Index(revision=secrets.token_hex(12))
        for name, parcel in models.items():
            rollout, versions = registry.catalog.rollout(name), layout_of(parcel.folder).versions or [1]
            if rollout and (problem := why_not_servable(rollout, versions)):
                raise SetupError(f"nothing was pushed, as a push replaces all of model {quoted(name)}: {problem}")
        now = datetime.now(UTC).isoformat(timespec="seconds")
        try:
            async with orders.turn(registry, STORE_TURN):
                for name, (folder, listing) in models.items():
                    digest = await upload(content, folder, listing, advance=advance)
                    trial.models[name] = Entry(manifest=digest, size=listing.size, pushed_at=now)
                await registry.put_order(TRIAL, trial.model_dump_json())
            workers = await _tried(registry, trial, patience_s)
            if workers and must_serve:
                await _require_served(registry, models, SPANNING_S * (workers > 1))
        except BaseException as error:
            with contextlib.suppress(InferError):  # then a worker ends the trial, once this turn has lapsed
                await registry.put_order(TRIAL, None)
                if isinstance(error, SetupError):
                    await _followed(registry)
            raise
        await _store(registry, content, index.models | trial.models)
        for name in models:
            await orders.withdraw(registry, name)
        await registry.put_order(TRIAL, None)
        await collect(registry, content)
        return workers


async def remove(registry: Registry, content: ContentStore, names: Collection[str]) -> None:
    async with orders.turn(registry, PUSH_TURN):
        pushed = (await restore(registry, content)).models
        if (name := min(set(names) - pushed.keys(), default=None)) is not None:
            raise SetupError(f"model {quoted(name)} was not pushed; those that were are {quoted(sorted(pushed))}")
        await _store(registry, content, {name: entry for name, entry in pushed.items() if name not in names})
        await _followed(registry)
        await collect(registry, content)


def count_serving(registry: Registry, name: str) -> int:
    records = (worker.models.get(name) for worker in registry.catalog.workers)
    return sum(bool(record and record.staying) for record in records)


async def _store(registry: Registry, content: ContentStore, models: dict[str, Entry]) -> None:
    text = Index(revision=secrets.token_hex(12), models=models).model_dump_json()
    await content.write_index(text)
    await registry.put_order(INDEX, text)


async def _tried(registry: Registry, trial: Index, patience_s: float) -> int:
    give_up_at = time.monotonic() + patience_s
    while True:
        if trial.revision not in registry.catalog.orders.get(TRIAL, ""):
            raise InferError(Code.UNAVAILABLE, "the registry lost this push before it was done; push again")
        done, busy = _progress(registry)
        for worker in done:
            for name, problem in worker.fleet.push_problems.items() if worker.fleet else ():
                raise SetupError(f"nothing was pushed, as model {quoted(name)} fails on {worker.host}: {problem}")
        if not busy:
            return len(done)
        if time.monotonic() > give_up_at:
            hosts = quoted(sorted({worker.host for worker in busy}))
            message = f"nothing was pushed, as {hosts} had not loaded it after {patience_s:g} s; see --timeout-secs"
            raise InferError(Code.DEADLINE_EXCEEDED, message)
        await asyncio.sleep(_POLL_S)


async def _require_served(registry: Registry, names: Collection[str], patience_s: float) -> None:
    await tasks.poll_until(lambda: all(count_serving(registry, name) for name in names), patience_s)
    for name in sorted(name for name in names if not count_serving(registry, name)):
        records = [worker.models[name] for worker in registry.catalog.workers if name in worker.models]
        reason = next(filter(None, (record.declined or record.reason for record in records)), "it was unloaded")
        raise SetupError(
            f"nothing was pushed, as no worker takes model {quoted(name)}: {reason}. "
            "If a worker that can is yet to start, pass --allow-unserved"
        )


async def _followed(registry: Registry) -> None:
    await tasks.poll_until(lambda: not _progress(registry)[1], TIDY_PATIENCE_S, _POLL_S)


def _progress(registry: Registry) -> tuple[list[WorkerRecord], list[WorkerRecord]]:
    """The workers that have acted on what is pushed now, and those that have yet to."""
    state = state_of(registry)
    reports = [(worker, worker.fleet.pushes == state) for worker in registry.catalog.workers if worker.fleet]
    return [worker for worker, done in reports if done], [worker for worker, done in reports if not done]

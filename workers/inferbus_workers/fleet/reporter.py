"""Keeps the registry told of a worker's models and counts. Inference never waits for it."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from inferbus.registry.base import LEASE_S, Registry
from inferbus.registry.fleet_records import FleetRecord
from inferbus.registry.records import WAITING, Counter, Counts, Outcome, WorkerRecord
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus_workers.devices.inventory import Devices
from inferbus_workers.fleet.model import Model
from inferbus_workers.telemetry.custom_metrics import CustomMetrics
from inferbus_workers.telemetry.statistics import Statistics

log = logging.getLogger(__name__)

COUNT_EVERY_S = 0.1
RENEW_EVERY_S = LEASE_S / 6
RETRY_S = 0.25


class LoadingStatus(NamedTuple):
    started: bool
    takes_orders: bool
    outcomes: Mapping[str, Outcome]
    fleet: FleetRecord | None


class Reporter:
    def __init__(
        self,
        registry: Registry,
        models: Mapping[str, Model],
        status: Callable[[], LoadingStatus],
        devices: Devices,
        labels: Mapping[str, str],
        memory_budget_bytes: int,
        summarises_latency: bool,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.metrics = CustomMetrics(self._note_metrics)
        self._metrics_changed = False
        self._status = status
        self._labels = dict(labels)
        self._memory_budget_bytes = memory_budget_bytes
        self._registry = registry
        self._models = models
        self._devices = devices
        self._state_changed, self._counted = asyncio.Event(), asyncio.Event()
        self._sequences = itertools.count()
        self._unsent: tuple[int, Counts] | None = None
        self._last_sent: Counts = {}
        self._tasks: list[asyncio.Task[None]] = []
        self.note_state_change = self._state_changed.set
        self._summarises_latency = summarises_latency
        self._in_use: set[tuple[Model, int]] = set()  # only these are counted, so that an idle model costs nothing

    def start(self) -> None:
        self.note_state_change()
        self._tasks = [tasks.spawn(self._keep_announcing()), tasks.spawn(self._keep_counting())]

    async def leave(self) -> None:
        await tasks.end_loops(*self._tasks)
        with contextlib.suppress(InferError):  # then the lease runs out by itself
            if self._unsent is not None:
                await self._send_counts()
            await self._send_counts()
            await self._registry.leave(self.id)

    def new_statistics(self, model: Model, version: int) -> Statistics:
        return Statistics(partial(self._note_use, (model, version)), self._summarises_latency)

    def take_counts(self) -> Counts:
        counts: Counts = {}
        in_use, self._in_use = self._in_use, set()
        for model, number in in_use:
            versions = [version for version in model.all_versions if version.number == number]
            taken = model.statistics_of(number).take() | {WAITING: sum(version.waiting for version in versions)}
            counts.update({Counter(model.name, number, name): value for name, value in taken.items() if value})
            if any(version.busy for version in versions):  # what waits is told each time, and a stream ends unannounced
                self._note_use((model, number))
        return counts

    def _note_use(self, key: tuple[Model, int]) -> None:
        if key not in self._in_use:
            self._in_use.add(key)
            self._counted.set()

    def _note_metrics(self) -> None:
        self._metrics_changed = True
        self._counted.set()

    async def _keep_announcing(self) -> None:
        reported = False
        while True:
            changed = await tasks.wait_for(self._state_changed, RENEW_EVERY_S)
            self._state_changed.clear()
            try:
                if changed or not await self._registry.renew(self.id):
                    await self._registry.announce(self._record())
                    if not changed:  # the registry has lost what it was told
                        self._note_metrics()
                reported = False
            except InferError as error:
                if not reported:
                    log.warning("%s; trying again", error)
                reported = True
                self.note_state_change()
                await asyncio.sleep(RETRY_S)

    async def _keep_counting(self) -> None:
        while True:
            await self._counted.wait()
            if self._unsent is None:
                self._counted.clear()
            try:
                await self._send_counts()
                if self._metrics_changed:
                    self._metrics_changed = False
                    await self._registry.put_metrics(self.id, self.metrics.as_json())
            except InferError:
                self._metrics_changed = True
                self._counted.set()
            await asyncio.sleep(COUNT_EVERY_S)

    async def _send_counts(self) -> None:
        sequence, counts = self._unsent = self._unsent or (next(self._sequences), self.take_counts())
        if counts or self._last_sent:  # an empty report says that nothing waits any more
            await self._registry.add_counts(self.id, sequence, counts)
        self._unsent, self._last_sent = None, counts

    def _record(self) -> WorkerRecord:
        models = {name: model.record() for name, model in self._models.items()}
        status = self._status()
        return WorkerRecord(
            id=self.id,
            host=socket.gethostname(),
            started=status.started,
            models=models,
            labels=self._labels,
            memory_budget_bytes=self._memory_budget_bytes,
            devices=self._devices.records(),
            takes_orders=status.takes_orders,
            outcomes=dict(status.outcomes),
            fleet=status.fleet,
        )

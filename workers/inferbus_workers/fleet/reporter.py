"""Keeps the registry told of a worker's models and counts. Inference never waits for it."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import socket
from collections.abc import Mapping

from inferbus.registry.base import LEASE_S, Registry
from inferbus.registry.fleet_records import FleetRecord
from inferbus.registry.records import Counts, Outcome, WorkerRecord
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus_workers.devices.inventory import Devices
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.tally import Tally
from inferbus_workers.telemetry.custom_metrics import CustomMetrics

log = logging.getLogger(__name__)

COUNT_EVERY_S = 0.1
RENEW_EVERY_S = LEASE_S / 6
RETRY_S = 0.25


class Reporter:
    def __init__(
        self,
        registry: Registry,
        models: Mapping[str, Model],
        metrics: CustomMetrics,
        devices: Devices,
        labels: Mapping[str, str],
        memory_budget_bytes: int,
        summarises_latency: bool,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.started = self.takes_orders = False
        self.outcomes: dict[str, Outcome] = {}
        self.fleet: FleetRecord | None = None
        self._metrics = metrics
        self._metrics_changed = False
        metrics.on_change = self._note_metrics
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
        self.tally = Tally(summarises_latency, self._counted.set)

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
                    await self._registry.put_metrics(self.id, self._metrics.as_json())
            except InferError:
                self._metrics_changed = True
                self._counted.set()
            await asyncio.sleep(COUNT_EVERY_S)

    async def _send_counts(self) -> None:
        sequence, counts = self._unsent = self._unsent or (next(self._sequences), self.tally.take())
        if counts or self._last_sent:  # an empty report says that nothing waits any more
            await self._registry.add_counts(self.id, sequence, counts)
        self._unsent, self._last_sent = None, counts

    def _record(self) -> WorkerRecord:
        models = {name: model.record() for name, model in self._models.items()}
        return WorkerRecord(
            id=self.id,
            host=socket.gethostname(),
            started=self.started,
            models=models,
            labels=self._labels,
            memory_budget_bytes=self._memory_budget_bytes,
            devices=self._devices.records(),
            takes_orders=self.takes_orders,
            outcomes=dict(self.outcomes),
            fleet=self.fleet,
        )

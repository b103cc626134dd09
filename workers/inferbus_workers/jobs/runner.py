"""Starts a consumer for each model and owner whose rows wait."""

import asyncio
import contextlib
import logging
import time

from inferbus.bus.base import Bus
from inferbus.caller import Caller
from inferbus.jobs import queue
from inferbus.jobs.store import JobStore
from inferbus.protocol.messages import Pins
from inferbus.registry.base import Registry
from inferbus.system import tasks
from inferbus.system.errors import InferError, quoted
from inferbus.transfer.offload import Offload
from inferbus_workers.jobs.consumer import JobConsumer

log = logging.getLogger(__name__)

TICK_S = 1
CHECK_S = 2
IDLE_LOOK_S = 5  # a notice may be lost
MIN_PAUSE_S = 0.05
LOOKING_SHARE = 0.05  # of the time, at most, however many jobs wait
MAX_CONSUMERS = 16
TURN_S = 30  # of a consumer, while more than that many have work
STOP_PATIENCE_S = 3

_Key = tuple[str, str]  # a model and an owner


class JobRunner:
    def __init__(self, bus: Bus, registry: Registry, store: JobStore) -> None:
        self._bus = bus
        self._registry = registry
        self._caller = Caller(bus)
        self._store = store
        self._offload = Offload()
        self._consumers: dict[_Key, tuple[JobConsumer, asyncio.Task[None]]] = {}
        self._began_at: dict[_Key, float] = {}
        self._news = asyncio.Event()
        self._loops: list[asyncio.Task[None]] = []
        self._reported = ""

    async def start(self) -> None:
        await self._store.watch(self._note, self._news.set)
        self._loops = [tasks.spawn(loop()) for loop in (self._keep_looking, self._keep_claims, self._keep_checking)]

    async def stop(self) -> None:
        """Store what has been answered, and give the rest back."""
        await tasks.end_loops(*self._loops)
        for consumer, _ in self._consumers.values():
            consumer.interrupt()
        await tasks.poll_until(lambda: not self._consumers, STOP_PATIENCE_S)
        await tasks.end_loops(*(task for _, task in self._consumers.values()))
        self._offload.close()

    def _serves(self, model: str) -> bool:
        record = self._registry.catalog.models.get(model)
        return record is not None and record.pulling and self._bus.consumes(model)

    def _anyone_has(self, pins: Pins) -> bool:
        """Whether each of these versions is served by some worker, which may only be too busy to take its rows."""
        return all(
            any(
                (model := worker.models.get(key.partition("/")[0]))
                and model.pulling
                and (version := model.versions.get(pin.version))
                and pin.fingerprint in ("", version.fingerprint)
                for worker in self._registry.catalog.workers
            )
            for key, pin in pins.items()
        )

    def _note(self, cancelled: bytes) -> None:
        self._news.set()
        for consumer, _ in self._consumers.values():
            if cancelled and consumer.holds(cancelled.decode("latin-1")):
                consumer.interrupt()

    async def _keep_claims(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            for (model, _), (consumer, _) in self._consumers.items():
                consumer.show_progress()
                if not self._serves(model):
                    consumer.interrupt()

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            for consumer, _ in list(self._consumers.values()):
                with contextlib.suppress(InferError):
                    await consumer.check_jobs()

    async def _keep_looking(self) -> None:
        while True:
            self._news.clear()
            began_at = time.monotonic()
            try:
                waiting = await queue.waiting(self._store.storage)
            except InferError:  # the link and the models' queues say what is wrong with NATS
                await asyncio.sleep(TICK_S)
                continue
            spent_s = time.monotonic() - began_at
            self._begin_consumers(waiting)
            await asyncio.sleep(min(max(MIN_PAUSE_S, spent_s / LOOKING_SHARE), TICK_S))
            await tasks.wait_for(self._news, TICK_S if waiting else IDLE_LOOK_S)

    def _begin_consumers(self, waiting: list[queue.Waiting]) -> None:
        names = {queue.queued_name(name): name for name in self._registry.catalog.models} if waiting else {}
        keys = {(names[each.model], each.owner) for each in waiting if self._serves(names.get(each.model, ""))}
        self._began_at = {key: self._began_at.get(key, 0) for key in keys | self._consumers.keys()}
        for key in sorted(keys - self._consumers.keys(), key=self._began_at.__getitem__):
            if len(self._consumers) == MAX_CONSUMERS:
                oldest = min(self._consumers, key=self._began_at.__getitem__)
                if time.monotonic() - self._began_at[oldest] > TURN_S:
                    self._consumers[oldest][0].wind_down()
                return
            consumer = JobConsumer(self._caller, self._store, self._offload, *key, self._serves, self._anyone_has)
            self._consumers[key], self._began_at[key] = (
                (consumer, tasks.spawn(self._work(key, consumer))),
                time.monotonic(),
            )

    async def _work(self, key: _Key, consumer: JobConsumer) -> None:
        try:
            await consumer.run()
        except InferError as error:
            if error.message != self._reported and not consumer.interrupted:
                log.warning("the jobs of model %s must wait: %s", quoted(key[0]), error)
            self._reported = error.message
            await asyncio.sleep(0 if consumer.interrupted else TICK_S)
        finally:
            del self._consumers[key]

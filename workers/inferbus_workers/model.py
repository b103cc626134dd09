"""One model in a worker: its loaded versions, its place on the queue, and its record in the registry."""

import asyncio
import math
import time
from collections.abc import Sequence

from inferbus import tasks
from inferbus.bus.base import Bus, Consumer, Delivery
from inferbus.config.as_json import config_to_json
from inferbus.errors import Code, InferError, quoted
from inferbus.messages import Reply, sequence_of
from inferbus.registry.records import ModelRecord, State, VersionRecord
from inferbus_workers.ensemble.scheduler import EnsembleScheduler
from inferbus_workers.scheduling.version import ServedVersion
from inferbus_workers.sources.base import Offer
from inferbus_workers.statistics import Statistics

UNLOAD_PATIENCE_S = 300


class Model:
    def __init__(self, name: str, offer: Offer | None) -> None:
        self.name = name
        self.offer = offer  # none if no source has it
        self.wanted = False  # the server is not ready without it
        self.expected_versions: Sequence[int] = ()
        self.versions: dict[int, ServedVersion] = {}
        self.retiring: dict[ServedVersion, asyncio.Task[None]] = {}  # replaced, and finishing what they hold
        self.statistics: dict[int, Statistics] = {}
        self.problem = ""  # with the last attempt to load it
        self.lock = asyncio.Lock()  # held while it loads or unloads
        self._state = State.LOADING
        self._latest: ServedVersion | None = None
        self._consumer: Consumer | None = None

    @property
    def all_versions(self) -> list[ServedVersion]:
        return [*self.versions.values(), *self.retiring]

    @property
    def ensembles(self) -> list[EnsembleScheduler]:
        return [version for version in self.versions.values() if isinstance(version, EnsembleScheduler)]

    @property
    def serving(self) -> bool:
        return self._state is State.READY

    @property
    def pulling(self) -> bool:
        return self._consumer is not None

    def find_version(self, number: int | None) -> ServedVersion | None:
        return self._latest if number is None else self.versions.get(number)

    def begin_loading(self, versions: Sequence[int]) -> None:
        if not self.serving:
            self._state, self.expected_versions, self.problem = State.LOADING, versions, ""

    async def serve(self, versions: Sequence[ServedVersion], bus: Bus) -> None:
        """Take over from the versions that serve now, between one request and the next."""
        for replaced in set(self.versions.values()) - set(versions):
            self.retiring[replaced] = tasks.spawn(self._retire(replaced))
        self.versions = {version.number: version for version in versions}
        for version in versions:
            version.on_window_change = self._resize
        self.expected_versions, self._latest = list(self.versions), self.versions[max(self.versions)]
        if self._consumer is None:
            self._consumer = await bus.consume(self.name, self._window, self._deliver)
        self._resize()
        self._state, self.wanted, self.problem = State.READY, True, ""

    def give_up(self, problem: str) -> None:
        self.problem = problem
        if not self.serving:
            self._state = State.UNAVAILABLE

    def begin_unloading(self) -> None:
        if self.serving:
            self._state = State.UNLOADING

    async def unload(self, bus: Bus) -> None:
        """Answer what has been accepted, in the queue too, and then free everything."""
        give_up_at = time.monotonic() + UNLOAD_PATIENCE_S
        while self._consumer is not None and await bus.backlog(self.name) and time.monotonic() < give_up_at:
            await asyncio.sleep(0.05)
        draining = tasks.spawn(self.drain())
        await asyncio.wait([draining], timeout=max(0, give_up_at - time.monotonic()))
        await tasks.poll_until(lambda: not any(each.busy for each in self.all_versions), give_up_at - time.monotonic())
        await self.stop(InferError(Code.UNAVAILABLE, f"model {quoted(self.name)} was unloaded before it could answer"))
        await draining
        self._state, self.problem, self.versions, self._latest = State.UNAVAILABLE, "", {}, None

    async def drain(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            await consumer.drain()

    async def stop(self, error: InferError | None = None) -> None:
        versions = self.all_versions
        await tasks.cancel(*self.retiring.values())
        self.retiring.clear()
        await asyncio.gather(*(version.stop(error) for version in versions))

    def record(self) -> ModelRecord:
        broken = self._latest.broken if isinstance(self._latest, EnsembleScheduler) and self.serving else ""
        return ModelRecord(
            wanted=self.wanted and not broken,
            pulling=self.serving and not broken,
            reason=broken or ("" if self.serving else self.problem),
            versions={number: self._version_record(number) for number in self.expected_versions},
        )

    def _version_record(self, number: int) -> VersionRecord:
        if self._state not in (State.READY, State.UNLOADING):
            unloaded = "unloaded" if self._state is State.UNAVAILABLE else ""
            return VersionRecord(state=self._state, reason=self.problem or unloaded)
        version = self.versions[number]
        if isinstance(version, EnsembleScheduler) and version.broken:
            return VersionRecord(state=State.UNAVAILABLE, reason=version.broken)
        return VersionRecord(
            state=State.LOADING if version.trouble else self._state,
            reason=version.trouble or (self.problem and f"still serving, but a reload failed: {self.problem}"),
            config=config_to_json(version.config),
            labels=version.labels,
            load_s=version.load_s,
        )

    @property
    def _window(self) -> int:
        return sum(version.window for version in self.all_versions)

    def _resize(self) -> None:
        if self._consumer is not None:
            self._consumer.resize(self._window, any(version.sweeps for version in self.versions.values()))

    async def _retire(self, version: ServedVersion) -> None:
        await tasks.poll_until(lambda: not version.busy, math.inf if version.keeps_state else UNLOAD_PATIENCE_S)
        await version.stop(InferError(Code.UNAVAILABLE, f"model {quoted(self.name)} was reloaded meanwhile; retry"))
        del self.retiring[version]
        self._resize()

    def _deliver(self, delivery: Delivery) -> None:
        number = delivery.request.version
        version = self._latest if number is None else self.versions.get(number)
        if self.retiring and (sequence_id := sequence_of(delivery.request)):  # a sequence keeps its instance
            owners = (old for old in self.retiring if old.has_sequence(sequence_id) and number in (None, old.number))
            version = next(owners, version)
        if version is not None:
            version.submit(delivery)
        else:
            message = f"model {quoted(self.name)} has no version {number} loaded; it serves {sorted(self.versions)}"
            delivery.respond(Reply.failure(InferError(Code.NOT_FOUND, message)))

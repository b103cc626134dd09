"""One model in a worker: how its last load went, its place on the queue, and its record in the registry."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence

from inferbus.bus.base import Bus, Consumer
from inferbus.registry.records import ModelRecord, State, VersionRecord
from inferbus.registry.rollouts import Rollout
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, quoted
from inferbus_workers.ensemble.scheduler import EnsembleScheduler
from inferbus_workers.fleet.lazy_version import LazyVersion
from inferbus_workers.fleet.version_set import UNLOAD_PATIENCE_S, VersionSet
from inferbus_workers.fleet.view import FleetView
from inferbus_workers.scheduling.version import ServedVersion
from inferbus_workers.sources.base import ModelArtifact
from inferbus_workers.telemetry.statistics import Statistics


class Model:
    def __init__(
        self, name: str, bus: Bus, view: FleetView, new_statistics: Callable[["Model", int], Statistics]
    ) -> None:
        self.name = name
        self.artifact: ModelArtifact | None = None  # none if no source has it
        self.wanted = False  # the server is not ready without it
        self.lock = asyncio.Lock()  # held while it loads or unloads
        self.expected_versions: Sequence[int] = ()  # what the last load picked
        self.newest = 0  # the highest version in the repository then
        self.rollout: Rollout | None = None  # as it stood then
        self.problem = ""  # with that load
        self.declined = ""  # why this host leaves it to others
        self.lacks_steps: Sequence[str] = ()  # it is declined until some worker serves these
        self.retry_at = math.inf  # or until there may be room
        self.paused = False  # it stays off its queue, as what it has loaded may have been replaced
        self._state = State.LOADING
        self._bus, self._view = bus, view
        self._versions = VersionSet(name, view, self.resize, self._roll_back)
        self._consumer: Consumer | None = None
        self._draining: asyncio.Task[None] | None = None
        self._is_off_queue = False
        self._new_statistics = new_statistics
        self._statistics: dict[int, Statistics] = {}

    @property
    def versions(self) -> Mapping[int, ServedVersion]:
        return self._versions.loaded

    @property
    def default(self) -> ServedVersion | None:
        return self._versions.default

    @property
    def untried(self) -> LazyVersion | None:
        return self._versions.untried

    @property
    def all_versions(self) -> list[ServedVersion]:
        """With those that were replaced, and still finish what they hold."""
        return self._versions.all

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
        return self.default if number is None else self.versions.get(number)

    def statistics_of(self, number: int) -> Statistics:
        """They outlast reloads of the version."""
        if number not in self._statistics:
            self._statistics[number] = self._new_statistics(self, number)
        return self._statistics[number]

    def use_artifact(self, artifact: ModelArtifact | None) -> bool:
        """From its next load on. Says whether that is a change."""
        if changed := self.artifact != artifact:
            self.artifact = artifact
        return changed

    def want(self) -> None:
        self.wanted = True

    def note_versions_on_disk(self, versions: Sequence[int]) -> None:
        self.newest = max(versions, default=0)

    def note_missing_steps(self, steps: Sequence[str]) -> None:
        self.lacks_steps = steps

    def begin_loading(self, versions: Sequence[int]) -> None:
        if not self.serving:
            self._state, self.expected_versions, self.problem = State.LOADING, versions, ""

    async def serve(self, versions: Sequence[ServedVersion], rollout: Rollout | None) -> None:
        """Take over from the versions that serve now, between one request and the next."""
        self.expected_versions, self.rollout, self.declined = [version.number for version in versions], rollout, ""
        self._versions.add(versions)
        self._choose()
        if self._consumer is None and not self._is_off_queue:
            await self._join_queue()
        self.resize()
        self._state, self.wanted, self.problem = State.READY, True, ""

    def pause(self) -> None:
        self.paused = self._is_off_queue = True
        self._begin_draining()

    def unpause(self) -> None:
        self.paused = False

    async def rejoin_queue(self) -> None:
        """After `unpause`."""
        if self._draining is not None:  # a process has one consumer of a model at a time
            await asyncio.wait([self._draining])
        async with self.lock:
            if self._is_off_queue and not self.paused:
                self._is_off_queue = False
                if self.serving:
                    await self._join_queue()
                    self.resize()

    def follow(self) -> bool:
        """Act on what the rest of the fleet has done. Says whether anything changed."""
        return self.serving and len(self.versions) > 1 and self._choose()

    def note_failed_load(self, rollout: Rollout | None) -> None:
        """It was this host's to run, so it is no longer left to others."""
        self.rollout, self.declined = rollout, ""

    def decline(self, reason: str, rollout: Rollout | None, retry_s: float) -> None:
        """Leave it to other workers, or to a later try."""
        self.give_up("")
        self.declined, self.wanted, self.rollout, self.retry_at = reason, True, rollout, time.monotonic() + retry_s

    def give_up(self, problem: str) -> None:
        self.problem = problem
        if not self.serving:
            self._state = State.UNAVAILABLE

    def withdraw(self) -> None:
        """Nobody wants it any more. `unload` follows."""
        self.wanted, self.declined, self.lacks_steps = False, "", ()
        self.begin_unloading()

    def begin_unloading(self) -> None:
        if self.serving:
            self._state = State.UNLOADING

    async def unload(self, empties_queue: bool = True) -> None:
        """Answer what has been accepted, in the queue too, and then free everything."""
        give_up_at = time.monotonic() + UNLOAD_PATIENCE_S
        while empties_queue and await self._has_backlog() and time.monotonic() < give_up_at:
            await asyncio.sleep(0.05)
        draining = tasks.spawn(self.drain())
        await asyncio.wait([draining], timeout=max(0, give_up_at - time.monotonic()))
        self._versions.end_canary()
        await tasks.poll_until(lambda: not any(each.busy for each in self.all_versions), give_up_at - time.monotonic())
        await self.stop(InferError(Code.UNAVAILABLE, f"model {quoted(self.name)} was unloaded before it could answer"))
        await draining
        self._state, self.problem = State.UNAVAILABLE, ""
        self._versions.clear()

    async def drain(self) -> None:
        """A worker that stops waits here too, for an unload that is under way."""
        self._begin_draining()
        if self._draining is not None and not self._draining.done():
            await self._draining

    async def stop(self, error: InferError | None = None) -> None:
        await self._versions.stop(error)

    def resize(self) -> None:
        if self._consumer is not None:
            takes_all_waiting = any(version.takes_all_waiting and version.window for version in self.versions.values())
            self._consumer.resize(window := self._window, takes_all_waiting and bool(window))

    def record(self) -> ModelRecord:
        default = self.default if self.serving else None
        broken = default.broken if isinstance(default, EnsembleScheduler) else ""
        failing = broken or (default.problem if isinstance(default, LazyVersion) else "")
        left = bool(self.declined) and not self.serving
        numbers = self.versions if self._state in (State.READY, State.UNLOADING) else self.expected_versions
        return ModelRecord(
            wanted=self.wanted and not (broken or left),
            pulling=self.serving and not (broken or self._is_off_queue),
            reason=broken or ("" if self.serving and not self.paused else self.problem),
            versions={number: self._version_record(number) for number in numbers},
            default=default.number if default else 0,
            newest=self.newest,
            declined=self.declined,
            eligible=self.wanted and self._state in (State.LOADING, State.READY) and not (failing or self.declined),
            settling=self.serving and self._versions.settling,
            rollout=self.rollout.revision if self.rollout else "",
        )

    def _version_record(self, number: int) -> VersionRecord:
        if self._state not in (State.READY, State.UNLOADING):
            unloaded = "unloaded" if self._state is State.UNAVAILABLE else ""
            return VersionRecord(state=self._state, reason=self.problem or self.declined or unloaded)
        version = self.versions[number]
        if isinstance(version, EnsembleScheduler) and version.broken:
            return VersionRecord(state=State.UNAVAILABLE, reason=version.broken)
        lazy = version if isinstance(version, LazyVersion) else None
        return VersionRecord(
            state=State.LOADING if version.trouble else self._state,
            reason=version.trouble
            or (self.problem and f"still serving, but a reload failed: {self.problem}")
            or (f"its last load on demand failed: {lazy.problem}" if lazy and lazy.problem else ""),
            config=version.config_json,
            labels=version.labels,
            load_s=version.load_s,
            token=version.token,
            fingerprint=version.fingerprint,
            callees=version.callees.served if version.callees else (),
            digest=version.short_digest,
            asleep=bool(lazy and not lazy.awake),
            memory_bytes=sum(each.memory_bytes for each in version.loaded),
            keeps_state=version.keeps_state,
            runs_once=version.runs_once,
        )

    @property
    def _window(self) -> int:
        if self._view.registry.contact.in_doubt:
            return 0
        return sum(version.window for version in self.all_versions)

    async def _has_backlog(self) -> bool:
        """Of requests that it can still take."""
        waking = any(isinstance(version, LazyVersion) and version.waking for version in self.versions.values())
        return self.pulling and (waking or self._window > 0) and bool(await self._bus.backlog(self.name))

    async def _join_queue(self) -> None:
        self._consumer = await self._bus.consume(self.name, self._window, self._versions.deliver)
        if self.paused:  # meanwhile
            self._begin_draining()

    def _begin_draining(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            self._draining = tasks.spawn(consumer.drain())

    def _choose(self) -> bool:
        return self._versions.choose(self.expected_versions, self.newest, self.rollout)

    def _roll_back(self, rollout: Rollout, reason: str) -> None:
        if self._view.rollout(self.name) == rollout:
            self._view.roll_back(self.name, rollout, self.newest, reason)

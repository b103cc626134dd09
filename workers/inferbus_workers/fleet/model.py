"""One model in a worker: its loaded versions, its place on the queue, and its record in the registry."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from functools import partial

from inferbus.bus.base import Bus, Consumer, Delivery
from inferbus.description import DESCRIBE
from inferbus.protocol.messages import Reply, Request, sequence_of
from inferbus.protocol.pins import check_pin, pin_of
from inferbus.registry.records import ModelRecord, State, VersionRecord
from inferbus.registry.rollouts import Rollout
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, quoted
from inferbus_workers.ensemble.scheduler import EnsembleScheduler
from inferbus_workers.fleet.canary import Canary
from inferbus_workers.fleet.lazy_version import LazyVersion
from inferbus_workers.fleet.view import FleetView
from inferbus_workers.repository.versions import choose_default, is_everywhere
from inferbus_workers.scheduling.version import ServedVersion
from inferbus_workers.sources.base import ModelArtifact
from inferbus_workers.telemetry.statistics import Statistics

UNLOAD_PATIENCE_S = 300


class Model:
    def __init__(self, name: str, artifact: ModelArtifact | None) -> None:
        self.name = name
        self.artifact = artifact  # none if no source has it
        self.wanted = False  # the server is not ready without it
        self.expected_versions: Sequence[int] = ()  # what the last load picked
        self.versions: dict[int, ServedVersion] = {}  # those, and any that the fleet has yet to change over from
        self.default: ServedVersion | None = None
        self.untried: LazyVersion | None = None  # it would be the default, but has yet to load on any worker
        self.retiring: dict[ServedVersion, asyncio.Task[None]] = {}  # replaced, and finishing what they hold
        self.statistics: dict[int, Statistics] = {}
        self.problem = ""  # with the last attempt to load it
        self.last_built: int | None = None  # the version that that attempt got to
        self.declined = ""  # why this host leaves it to others
        self.lacks_steps: Sequence[str] = ()  # it is declined until some worker serves these
        self.retry_at = math.inf  # or until there may be room
        self.rollout: Rollout | None = None  # as it stood at the last load
        self.newest = 0  # the highest version in the repository then
        self.memory_bytes = 0  # what a version took when it last loaded
        self.lock = asyncio.Lock()  # held while it loads or unloads
        self.paused = False  # it stays off its queue, as what it has loaded may have been replaced
        self._state = State.LOADING
        self._view: FleetView | None = None
        self._canary: Canary | None = None
        self._settling = self._has_several = self._is_off_queue = False
        self._consumer: Consumer | None = None
        self._draining: asyncio.Task[None] | None = None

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
        return self.default if number is None else self.versions.get(number)

    def begin_loading(self, versions: Sequence[int]) -> None:
        if not self.serving:
            self._state, self.expected_versions, self.problem = State.LOADING, versions, ""

    async def serve(self, versions: Sequence[ServedVersion], bus: Bus, view: FleetView) -> None:
        """Take over from the versions that serve now, between one request and the next."""
        self.expected_versions, self._view = [version.number for version in versions], view
        self._keep({**self.versions, **{version.number: version for version in versions}})
        self.default = self.default and self.versions[self.default.number]
        for version in versions:
            version.on_window_change = self.resize
        self._choose(view)
        if self._consumer is None and not self._is_off_queue:
            await self._join_queue(bus)
        self.resize()
        self._state, self.wanted, self.problem = State.READY, True, ""

    def pause(self) -> None:
        self.paused = self._is_off_queue = True
        self._begin_draining()

    async def resume(self, bus: Bus) -> None:
        """Once `paused` has been cleared."""
        if self._draining is not None:  # a process has one consumer of a model at a time
            await asyncio.wait([self._draining])
        async with self.lock:
            if self._is_off_queue and not self.paused:
                self._is_off_queue = False
                if self.serving:
                    await self._join_queue(bus)
                    self.resize()

    def follow(self) -> bool:
        """Act on what the rest of the fleet has done. Says whether anything changed."""
        if not (self.serving and self._view and len(self.versions) > 1):
            return False
        before = self.default, self._canary, self._settling, len(self.versions)
        self._choose(self._view)
        return before != (self.default, self._canary, self._settling, len(self.versions))

    def give_up(self, problem: str) -> None:
        self.problem = problem
        if not self.serving:
            self._state = State.UNAVAILABLE

    def begin_unloading(self) -> None:
        if self.serving:
            self._state = State.UNLOADING

    async def unload(self, bus: Bus, empties_queue: bool = True) -> None:
        """Answer what has been accepted, in the queue too, and then free everything."""
        give_up_at = time.monotonic() + UNLOAD_PATIENCE_S
        while empties_queue and self._takes_more and await bus.backlog(self.name) and time.monotonic() < give_up_at:
            await asyncio.sleep(0.05)
        draining = tasks.spawn(self.drain())
        await asyncio.wait([draining], timeout=max(0, give_up_at - time.monotonic()))
        self._set_canary(None)
        await tasks.poll_until(lambda: not any(each.busy for each in self.all_versions), give_up_at - time.monotonic())
        await self.stop(InferError(Code.UNAVAILABLE, f"model {quoted(self.name)} was unloaded before it could answer"))
        await draining
        self._state, self.problem, self.versions, self.default = State.UNAVAILABLE, "", {}, None

    async def drain(self) -> None:
        """A worker that stops waits here too, for an unload that is under way."""
        self._begin_draining()
        if self._draining is not None and not self._draining.done():
            await self._draining

    async def stop(self, error: InferError | None = None) -> None:
        versions = self.all_versions
        await tasks.cancel(*self.retiring.values())
        self.retiring.clear()
        await asyncio.gather(*(version.stop(error) for version in versions))

    def resize(self) -> None:
        if self._consumer is not None:
            sweeps = any(version.sweeps and version.window for version in self.versions.values())
            self._consumer.resize(window := self._window, sweeps and bool(window))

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
            settling=self.serving and self._settling,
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
        if self._view is not None and self._view.registry.contact.in_doubt:
            return 0
        return sum(version.window for version in self.all_versions)

    @property
    def _takes_more(self) -> bool:
        waking = any(isinstance(version, LazyVersion) and version.waking for version in self.versions.values())
        return self.pulling and (waking or self._window > 0)

    async def _join_queue(self, bus: Bus) -> None:
        self._consumer = await bus.consume(self.name, self._window, self._deliver)
        if self.paused:  # meanwhile
            self._begin_draining()

    def _begin_draining(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            self._draining = tasks.spawn(consumer.drain())

    def _choose(self, view: FleetView) -> None:
        """Set the default version and the candidate, and retire what neither this worker nor the fleet needs."""
        rollout, peers = view.rollout(self.name), [peer.versions for peer in view.peers(self.name)]
        if rollout and (rollout.has_lapsed(self.newest) or rollout.stable not in self.versions):
            rollout = None
        wanted = rollout.stable if rollout else max(self.expected_versions)
        if rollout is None and self.rollout != view.rollout(self.name) and self.default:
            wanted = self.default.number  # until the load that the change calls for
        self.default = self._next_default(self.versions[wanted], peers)
        self._settling = self.default.number != wanted
        candidate = self.versions.get(rollout.on_trial) if rollout and rollout.on_trial is not None else None
        if not (rollout and candidate and candidate is not self.default and is_everywhere(candidate.number, peers)):
            self._set_canary(None)
        elif not (now := self._canary) or (now.rollout, now.stable, now.candidate) != (
            rollout,
            self.default,
            candidate,
        ):
            on_failure = partial(self._roll_back, view, rollout)
            self._set_canary(Canary(rollout, self.default, candidate, on_failure, lambda: self.default))
        needed = {*self.expected_versions, self.default.number, wanted}
        self._keep({number: version for number, version in self.versions.items() if number in needed})

    def _next_default(self, wanted: ServedVersion, peers: Sequence[Mapping[int, VersionRecord]]) -> ServedVersion:
        """A spare loads nothing, so it goes by whether the version has loaded on another worker."""
        number, current, self.untried = wanted.number, self.default, None
        has_loaded = wanted.load_s or any(versions[number].load_s for versions in peers if number in versions)
        if current and current is not wanted and isinstance(wanted, LazyVersion) and not has_loaded:
            self.untried = wanted
            return current
        return self.versions[choose_default(number, current.number if current else None, peers)]

    def _set_canary(self, canary: Canary | None) -> None:
        old, self._canary = self._canary, canary
        if old is not None:
            old.stable.trial = b""
            old.end(lost=old.candidate not in (self.default, canary and canary.candidate))
        if canary is not None:
            canary.stable.trial = canary.rollout.revision.encode()

    def _roll_back(self, view: FleetView, rollout: Rollout, reason: str) -> None:
        if view.rollout(self.name) == rollout:
            view.roll_back(self.name, rollout, self.newest, reason)
        self._set_canary(None)

    def _keep(self, versions: dict[int, ServedVersion]) -> None:
        for replaced in set(self.versions.values()) - set(versions.values()):
            self.retiring[replaced] = tasks.spawn(self._retire(replaced))
        self.versions = dict(sorted(versions.items()))
        self._has_several = len(self.all_versions) > 1

    async def _retire(self, version: ServedVersion) -> None:
        await tasks.poll_until(lambda: not version.busy, math.inf if version.keeps_state else UNLOAD_PATIENCE_S)
        await version.stop(InferError(Code.UNAVAILABLE, f"model {quoted(self.name)} was reloaded meanwhile; retry"))
        del self.retiring[version]
        self._has_several = len(self.all_versions) > 1
        self.resize()

    def _deliver(self, delivery: Delivery) -> None:
        number = delivery.request.version
        version: ServedVersion | Canary | None = self.default if number is None else self.versions.get(number)
        try:
            if self._has_several:
                version = self._owner_of(delivery) or (
                    self._chosen_for(delivery.request) if number is None else version
                )
            if delivery.request.members and not (isinstance(version, ServedVersion) and version.bundle_rows):
                raise InferError(Code.UNAVAILABLE, "it has stopped taking bundles")
            if version is None:
                check_pin(delivery.request, None)
                message = f"model {quoted(self.name)} has no version {number} loaded; it serves {sorted(self.versions)}"
                raise InferError(Code.NOT_FOUND, message)
        except InferError as error:
            delivery.respond(Reply.failure(error))
        else:
            version.submit(delivery)

    def _chosen_for(self, request: Request) -> ServedVersion | Canary | None:
        """A file or a job takes no part in a trial: it asks about the stable version, and is then pinned to it."""
        if pin := pin_of(request):
            return self.versions.get(pin.version)
        is_question = not request.inputs and request.parameters and DESCRIBE in request.parameters
        return self.default if is_question else self._canary or self.default

    def _owner_of(self, delivery: Delivery) -> ServedVersion | None:
        """A sequence keeps its instance, through reloads and rollouts."""
        if not (sequence_id := sequence_of(delivery.request)):
            return None
        number, versions = delivery.request.version, [*self.retiring, *self.versions.values()]
        return next((v for v in versions if v.has_sequence(sequence_id) and number in (None, v.number)), None)

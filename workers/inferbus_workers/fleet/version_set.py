"""A model's loaded versions, and which of them gets each request."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from inferbus.bus.base import Delivery
from inferbus.description import DESCRIBE
from inferbus.protocol.messages import Reply, Request, sequence_of
from inferbus.protocol.pins import check_pin, is_pinned, pin_of
from inferbus.registry.records import VersionRecord
from inferbus.registry.rollouts import Rollout
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, quoted
from inferbus_workers.fleet.canary import Canary
from inferbus_workers.fleet.lazy_version import LazyVersion
from inferbus_workers.fleet.view import FleetView
from inferbus_workers.repository.versions import choose_default, is_everywhere
from inferbus_workers.scheduling.version import ServedVersion

UNLOAD_PATIENCE_S = 300


class VersionSet:
    def __init__(
        self, name: str, view: FleetView, on_retired: Callable[[], None], roll_back: Callable[[Rollout, str], None]
    ) -> None:
        self.loaded: dict[int, ServedVersion] = {}  # those picked, and any that the fleet has yet to change over from
        self.default: ServedVersion | None = None
        self.untried: LazyVersion | None = None  # it would be the default, but has yet to load on any worker
        self.settling = False  # the default is not yet the one that is wanted
        self._name, self._view, self._on_retired, self._roll_back = name, view, on_retired, roll_back
        self._retiring: dict[ServedVersion, asyncio.Task[None]] = {}  # replaced, and finishing what they hold
        self._canary: Canary | None = None
        self._has_several = False

    @property
    def all(self) -> list[ServedVersion]:
        return [*self.loaded.values(), *self._retiring]

    def add(self, versions: Sequence[ServedVersion]) -> None:
        """Each replaces the one with its number, if there is one."""
        self._keep({**self.loaded, **{version.number: version for version in versions}})
        self.default = self.default and self.loaded[self.default.number]

    def choose(self, picked: Sequence[int], newest: int, picked_for: Rollout | None) -> bool:
        """Set the default version and the candidate, and retire what neither this worker nor the fleet needs.

        The arguments are from the last load. Says whether anything changed.
        """
        view, before = self._view, (self.default, self._canary, self.settling, len(self.loaded))
        rollout, peers = view.rollout(self._name), [peer.versions for peer in view.peers(self._name)]
        if rollout and (rollout.has_lapsed(newest) or rollout.stable not in self.loaded):
            rollout = None
        wanted = rollout.stable if rollout else max(picked)
        if rollout is None and picked_for != view.rollout(self._name) and self.default:
            wanted = self.default.number  # until the load that the change calls for
        self.default = stable = self._next_default(self.loaded[wanted], peers)
        self.settling = stable.number != wanted
        candidate = self.loaded.get(rollout.on_trial) if rollout and rollout.on_trial is not None else None
        if not (rollout and candidate and candidate is not stable and is_everywhere(candidate.number, peers)):
            self.end_canary()
        elif not (now := self._canary) or (now.rollout, now.stable, now.candidate) != (rollout, stable, candidate):
            on_failure = partial(self._fail_canary, rollout)
            self._set_canary(Canary(rollout, stable, candidate, on_failure, lambda: self.default))
        needed = {*picked, stable.number, wanted}
        self._keep({number: version for number, version in self.loaded.items() if number in needed})
        return before != (self.default, self._canary, self.settling, len(self.loaded))

    def end_canary(self) -> None:
        self._set_canary(None)

    async def stop(self, error: InferError | None) -> None:
        versions = self.all
        await tasks.cancel(*self._retiring.values())
        self._retiring.clear()
        await asyncio.gather(*(version.stop(error) for version in versions))

    def clear(self) -> None:
        self.loaded, self.default = {}, None

    def deliver(self, delivery: Delivery) -> None:
        number = delivery.request.version
        version: ServedVersion | Canary | None = self.default if number is None else self.loaded.get(number)
        try:
            if self._has_several:
                version = self._owner_of(delivery) or (
                    self._chosen_for(delivery.request) if number is None else version
                )
            if delivery.request.other_ids and not (isinstance(version, ServedVersion) and version.max_group_rows):
                raise InferError(Code.UNAVAILABLE, "it has stopped taking groups of requests")
            if version is None:
                check_pin(delivery.request, None)
                message = f"model {quoted(self._name)} has no version {number} loaded; it serves {sorted(self.loaded)}"
                raise InferError(Code.NOT_FOUND, message)
        except InferError as error:
            delivery.respond(Reply.failure(error))
        else:
            version.submit(delivery)

    def _chosen_for(self, request: Request) -> ServedVersion | Canary | None:
        """A file or a job takes no part in a trial: it asks about the stable version, and is then pinned to it."""
        if pin := pin_of(request):
            return self.loaded.get(pin.version)
        is_question = not request.inputs and request.parameters and DESCRIBE in request.parameters
        return self.default if is_question or is_pinned(request) else self._canary or self.default

    def _owner_of(self, delivery: Delivery) -> ServedVersion | None:
        """A sequence keeps its instance, through reloads and rollouts."""
        if not (sequence_id := sequence_of(delivery.request)):
            return None
        number, versions = delivery.request.version, [*self._retiring, *self.loaded.values()]
        return next((v for v in versions if v.has_sequence(sequence_id) and number in (None, v.number)), None)

    def _next_default(self, wanted: ServedVersion, peers: Sequence[Mapping[int, VersionRecord]]) -> ServedVersion:
        """A spare loads nothing, so it goes by whether the version has loaded on another worker."""
        number, current, self.untried = wanted.number, self.default, None
        has_loaded = wanted.load_s or any(versions[number].load_s for versions in peers if number in versions)
        if current and current is not wanted and isinstance(wanted, LazyVersion) and not has_loaded:
            self.untried = wanted
            return current
        return self.loaded[choose_default(number, current.number if current else None, peers)]

    def _set_canary(self, canary: Canary | None) -> None:
        old, self._canary = self._canary, canary
        if old is not None:
            old.stable.note_trial("")
            old.end(lost=old.candidate not in (self.default, canary and canary.candidate))
        if canary is not None:
            canary.stable.note_trial(canary.rollout.revision)

    def _fail_canary(self, rollout: Rollout, reason: str) -> None:
        self._roll_back(rollout, reason)
        self.end_canary()

    def _keep(self, versions: dict[int, ServedVersion]) -> None:
        for replaced in set(self.loaded.values()) - set(versions.values()):
            self._retiring[replaced] = tasks.spawn(self._retire(replaced))
        self.loaded = dict(sorted(versions.items()))
        self._has_several = len(self.all) > 1

    async def _retire(self, version: ServedVersion) -> None:
        await tasks.poll_until(lambda: not version.busy, math.inf if version.keeps_state else UNLOAD_PATIENCE_S)
        await version.stop(InferError(Code.UNAVAILABLE, f"model {quoted(self._name)} was reloaded meanwhile; retry"))
        del self._retiring[version]
        self._has_several = len(self.all) > 1
        self._on_retired()

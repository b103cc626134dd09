"""Decides, again and again, which of a worker's lazy versions should be loaded."""

import asyncio
import itertools
import time
from collections.abc import Mapping

from inferbus.bus.base import Bus
from inferbus_workers.fleet.lazy_version import RETRY_S, LazyVersion, Role
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.placement import holds_replica
from inferbus_workers.fleet.view import FleetView

BACKLOG_TICKS = 3  # a queue that stays for this many looks has outgrown the workers that have its model loaded
QUIET_QUEUES_A_TICK = 10  # each costs two questions to NATS, so many idle models take turns


class IdlePolicy:
    def __init__(self, models: Mapping[str, Model], bus: Bus, view: FleetView, idle_unload_s: float) -> None:
        self._models = models
        self._bus = bus
        self._view = view
        self._idle_unload_s = idle_unload_s
        self._backlogs: dict[Model, int] = {}  # for how many looks in a row
        self._next_quiet = 0

    def role_of(self, model: Model, version: LazyVersion) -> Role:
        if replicas := version.placement.replicas:
            me, others = self._view.worker_id, self._view.others(model.name)
            eligible = [worker for worker, record in others.items() if record.eligible]
            loaded = [worker for worker, record in others.items() if record.awake] + [me] * bool(version.awake)
            if version.problem and any(others[worker].pulling for worker in eligible):
                return Role.SPARE if time.monotonic() - version.failed_at < 12 * RETRY_S else Role.KEPT
            if not holds_replica(me, model.name, replicas, eligible, loaded):
                return Role.SPARE
        # One that has failed must still take requests, to refuse them.
        return Role.ON_DEMAND if version.placement.on_demand or version.problem else Role.KEPT

    def apply(self) -> None:
        now = time.monotonic()
        for model, versions in self._lazy():
            elsewhere = any(record.awake for record in self._view.peers(model.name))
            windows = [version.window for version in versions]
            for version in versions:
                version.assign(self.role_of(model, version), stands_by=elsewhere)
                if version.busy:
                    version.note_use(now)
                elif version.awake and now - version.used_at > self._patience_s(version):
                    version.sleep()
                is_kept = version.role is Role.KEPT and (not version.problem or version is model.default)
                if is_kept or (version is model.untried and version.role is Role.ON_DEMAND and not version.problem):
                    version.begin_waking()
            if windows != [version.window for version in versions]:
                model.resize()

    async def load_for_backlogs(self) -> None:
        """Load here too a model whose queue the other workers do not empty."""
        standing_by = {
            model: version
            for model, _ in self._lazy()
            if isinstance(version := model.default, LazyVersion) and version.role is Role.ON_DEMAND
            if version.stands_by and not (version.awake or version.problem)
        }
        before, self._backlogs = self._backlogs, {}
        asked = [model for model in before if model in standing_by]
        asked += self._in_turn([model for model in standing_by if model not in before])
        backlogs = await asyncio.gather(*(self._bus.backlog(model.name) for model in asked))
        for model in itertools.compress(asked, backlogs):
            self._backlogs[model] = before.get(model, 0) + 1
            if self._backlogs[model] >= BACKLOG_TICKS and model.serving and standing_by[model] is model.default:
                standing_by[model].begin_waking()

    def _in_turn(self, quiet: list[Model]) -> list[Model]:
        first = self._next_quiet if self._next_quiet < len(quiet) else 0
        self._next_quiet = first + QUIET_QUEUES_A_TICK
        return quiet[first : self._next_quiet]

    def _patience_s(self, version: LazyVersion) -> float:
        if version.role is Role.SPARE:
            return RETRY_S  # for the requests that it had already asked for
        idle_s = self._idle_unload_s if version.placement.idle_unload_s is None else version.placement.idle_unload_s
        return idle_s if idle_s and version.role is Role.ON_DEMAND else float("inf")

    def _lazy(self) -> list[tuple[Model, list[LazyVersion]]]:
        return [
            (model, versions)
            for model in self._models.values()
            if model.serving
            and (versions := [each for each in model.versions.values() if isinstance(each, LazyVersion)])
        ]

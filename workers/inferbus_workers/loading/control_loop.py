"""Acts on the fleet's records and on the passing of time: rollouts, placement, idle models and memory."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping

from inferbus.system import tasks
from inferbus_workers.fleet.idle_policy import IdlePolicy
from inferbus_workers.fleet.memory_budget import MemoryBudget
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.view import FleetView
from inferbus_workers.loading.loader import Loader
from inferbus_workers.loading.stale_models import StaleModelGuard

TICK_S = 0.5
MEASURE_EVERY_S = 5


class ControlLoop:
    def __init__(
        self,
        models: Mapping[str, Model],
        view: FleetView,
        loader: Loader,
        idle_policy: IdlePolicy,
        memory_budget: MemoryBudget,
        stale_models: StaleModelGuard,
        rescan: Callable[[str], Awaitable[None]],
    ) -> None:
        self._models = models
        self._view = view
        self._loader = loader
        self._idle_policy = idle_policy
        self._memory_budget = memory_budget
        self._stale_models = stale_models
        self._rescan = rescan
        self._reloads: dict[Model, asyncio.Task[None]] = {}
        self._candidates: dict[Model, int] = {}  # that those are loading
        self._ticking: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._view.registry.on_change.append(self._follow)
        self._ticking = tasks.spawn(self._keep_ticking())

    async def stop(self) -> None:
        if self._ticking is not None:
            self._view.registry.on_change.remove(self._follow)
            await tasks.end_loops(self._ticking)
            await tasks.cancel(*self._reloads.values())
            await self._stale_models.stop()

    def _follow(self) -> None:
        changed = False
        for model in self._models.values():
            changed |= model.follow()
            if model not in self._reloads and not model.lock.locked() and self._must_reload(model):
                self._begin_reload(model)
        for model in [model for model, number in self._candidates.items() if self._is_called_off(model, number)]:
            del self._candidates[model]
            self._reloads[model].cancel()  # it may never finish, and the rollback would wait for it
        changed |= self._stale_models.check()
        self._idle_policy.apply()
        self._loader.steps.follow(changed)

    def _begin_reload(self, model: Model) -> None:
        def forget(_: object) -> None:
            del self._reloads[model]
            self._candidates.pop(model, None)

        self._reloads[model] = tasks.spawn(self._reload(model))
        self._reloads[model].add_done_callback(forget)
        rollout = self._view.rollout(model.name)
        if model.serving and not model.declined and rollout and rollout.on_trial is not None:
            self._candidates[model] = rollout.on_trial

    def _is_called_off(self, model: Model, candidate: int) -> bool:
        rollout = self._view.rollout(model.name)
        return rollout is not None and rollout.phase == "rolled back" and candidate not in model.versions

    def _must_reload(self, model: Model) -> bool:
        if not model.wanted:
            return False
        if model.declined and model.serving:
            return bool(self._view.peers(model.name))
        if model.lacks_steps:
            served = self._view.registry.catalog.models
            return all(step in served and served[step].pulling for step in model.lacks_steps)
        if model.declined and time.monotonic() > model.retry_at:
            return True
        return bool(model.serving or model.declined) and model.rollout != self._view.rollout(model.name)

    async def _reload(self, model: Model) -> None:
        if model.declined and model.serving:
            await self._loader.hand_over(model)
        else:
            await self._rescan(model.name)
            await self._loader.reload(model)
        await asyncio.sleep(TICK_S if model.lacks_steps else 0)

    async def _keep_ticking(self) -> None:
        measured_at = time.monotonic()
        while True:
            self._follow()
            self._view.tell_rollbacks()
            await self._idle_policy.load_for_backlogs()
            await self._loader.release_snapshots()
            if time.monotonic() - measured_at > MEASURE_EVERY_S:
                await self._memory_budget.review()
                measured_at = time.monotonic()
            await asyncio.sleep(TICK_S)

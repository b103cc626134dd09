"""Keeps a worker that missed a rollback, a push or an order from answering with what it still has loaded.

A worker that is in touch serves on while it reloads, because the command waits for it. Nothing waits for one that was
cut off, so it leaves each model that has changed to the others until it has caught up.
"""

import logging
import math
from collections.abc import Callable, Mapping

from inferbus.registry.orders import MODEL_PREFIX
from inferbus.registry.stamps import ABSENT_AFTER_S
from inferbus.system import tasks
from inferbus.system.errors import quoted
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.view import FleetView
from inferbus_workers.loading.steps import EnsembleSteps

log = logging.getLogger(__name__)


class StaleModelGuard:
    def __init__(
        self,
        models: Mapping[str, Model],
        view: FleetView,
        steps: EnsembleSteps,
        revision_of: Callable[[str], object],
        is_up_to_date: Callable[[str], bool],
    ) -> None:
        """`revision_of` a model changes whenever its pushes or orders do."""
        self._models, self._view, self._steps = models, view, steps
        self._revision_of, self._is_up_to_date = revision_of, is_up_to_date
        self._contact = view.registry.contact
        self._in_doubt, self._read_at = False, math.inf
        self._orders: object = None
        self._revisions: dict[str, object] = {}
        self._behind: set[str] = set()
        self._resuming = tasks.Pending()

    def check(self) -> bool:
        """Says whether any model has left its queue, or may return to it."""
        if self._in_doubt != self._contact.in_doubt:
            self._in_doubt = self._contact.in_doubt
            for model in self._models.values():
                model.resize()
        behind = (self._behind | self._newly_behind()) & self._models.keys()
        behind = {name for name in behind if not self._has_caught_up(self._models[name])}
        if behind == self._behind:
            return False
        for name in behind - self._behind:
            log.warning("model %s changed while this worker was cut off; it waits until that has loaded", quoted(name))
        self._behind = behind
        for name, model in self._models.items():  # an ensemble may have cached its step's answers
            if not behind.isdisjoint(self._steps.reachable_from(name)):
                model.pause()
            elif model.paused:
                model.unpause()
                self._resuming.spawn(self._resume(model))
        return True

    async def stop(self) -> None:
        await tasks.cancel(*self._resuming)

    async def _resume(self, model: Model) -> None:
        await model.rejoin_queue()
        self._steps.rewire()

    def _newly_behind(self) -> set[str]:
        is_late, changed = False, set[str]()
        if (orders := self._view.registry.catalog.orders) is not self._orders:
            before, self._revisions = self._revisions, {name: self._revision_of(name) for name in self._models}
            is_late, self._orders = self._contact.is_late and self._orders is not None, orders
            changed = {name for name, now in self._revisions.items() if is_late and before.get(name) != now}
        has_returned, self._read_at = self._contact.read_at - self._read_at > ABSENT_AFTER_S, self._contact.read_at
        if has_returned:
            changed |= self._applied_elsewhere()
        if not (is_late or has_returned or self._contact.is_absent):
            return set()
        models = (model for model in self._models.values() if model.versions or model.lock.locked())
        return {model.name for model in models if model.name in changed or self._defies_rollout(model)}

    def _applied_elsewhere(self) -> set[str]:
        """This worker may have been cut off in the middle of such a load."""
        catalog = self._view.registry.catalog
        return {
            name
            for worker in catalog.workers
            for name, outcome in worker.outcomes.items()
            if outcome.revision in catalog.orders.get(MODEL_PREFIX + name, "") and not self._is_up_to_date(name)
        }

    def _defies_rollout(self, model: Model) -> bool:
        if (rollout := self._view.rollout(model.name)) is None or model.default is None:
            return False
        return model.default.number != rollout.stable and not rollout.has_lapsed(model.newest)

    def _has_caught_up(self, model: Model) -> bool:
        if model.lock.locked() or not self._is_up_to_date(model.name):
            return False
        return not (model.serving and (model.problem or model.declined or self._defies_rollout(model)))

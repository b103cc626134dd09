"""Carries out the fleet's orders to load and unload, and reports how each went."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping

from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelOrder, Outcome
from inferbus.system import tasks
from inferbus.system.errors import InferError, LoadError, quoted
from inferbus_workers.fleet.model import Model
from inferbus_workers.loading.desired_state import DesiredState, override_of
from inferbus_workers.loading.loader import Loader
from inferbus_workers.sources.catalog import Sources

log = logging.getLogger(__name__)


class OrderReconciler:
    def __init__(
        self,
        models: Mapping[str, Model],
        sources: Sources,
        desired: DesiredState,
        loader: Loader,
        registry: Registry,
        scan: Callable[[], Awaitable[None]],
        add_model: Callable[[str], Model],
        announce: Callable[[], None],
    ) -> None:
        self.seen: dict[str, str] = {}  # each model's order, as text
        self.outcomes: dict[str, Outcome] = {}
        self._models, self._sources, self._desired = models, sources, desired
        self._loader, self._registry = loader, registry
        self._scan, self._add_model, self._announce = scan, add_model, announce
        self._applying = tasks.Pending()
        self._in_force: dict[str, str] = {}  # the revision of its last order that succeeded
        self._wanted_before: dict[str, bool] = {}  # its last order to load

    def start(self) -> None:
        self._registry.on_change.append(self._read_orders)
        self._read_orders()

    async def caught_up(self) -> None:
        while self._applying:
            await asyncio.wait(list(self._applying))

    async def stop(self) -> None:
        if self._read_orders in self._registry.on_change:
            self._registry.on_change.remove(self._read_orders)
        self._desired.stop_taking_orders()
        await tasks.cancel(*self._applying)

    def has_applied(self, name: str) -> bool:
        if (order := self._desired.standing_order(name)) is None:
            return not self._applying
        outcome = self.outcomes.get(name)
        return outcome is not None and outcome.revision == order.revision and not (outcome.found and outcome.problem)

    def _read_orders(self) -> None:
        if not self._desired.takes_orders:
            if not self._desired.begin_taking_orders():
                return
            self._announce()
        prefix = orders.MODEL_PREFIX
        current = {
            key[len(prefix) :]: text for key, text in self._registry.catalog.orders.items() if key.startswith(prefix)
        }
        fresh = {
            name: ModelOrder.model_validate_json(text) for name, text in current.items() if self.seen.get(name) != text
        }
        for name in self.seen.keys() - current.keys():
            self.outcomes.pop(name, None)
            self._applying.spawn(self._undo(name, ModelOrder.model_validate_json(self.seen[name])))
        self.seen = current
        if fresh:
            self._applying.spawn(self._apply_in_turn(fresh))

    async def _apply_in_turn(self, fresh: Mapping[str, ModelOrder]) -> None:
        if any(order.load for order in fresh.values()):
            await self._scan()
        for name in sorted(fresh, key=lambda name: fresh[name].placed_ns):
            self._applying.spawn(self._apply(name, fresh[name]))

    async def _apply(self, name: str, order: ModelOrder) -> None:
        outcome = Outcome(revision=order.revision)
        if not self._stands(name, order):
            return
        if not order.load:
            if name in self._models:
                await self._loader.unload(name, order.with_dependents)
        elif problem := await self._owners_problem(name, order):
            outcome.problem = problem
        elif not (order.has_files or name in self._sources.artifacts):
            outcome.problem, outcome.found = "it is not in the model repository", False
        elif self._in_force.get(name) != order.revision:  # a failed order's predecessor comes back
            self._wanted_before[name] = self._add_model(name).wanted
            try:
                override = await override_of(self._registry, name, order)
                outcome.problem = (await self._loader.load([name], {name: override})).get(name, "")
            except (LoadError, InferError, OSError) as error:
                outcome.problem = str(error)
                log.error("cannot load model %s as it was ordered: %s", quoted(name), error)
            await self._desired.share(() if outcome.problem else self._loader.steps.reachable_from(name))
        if not outcome.problem:
            self._in_force[name] = order.revision
        if self._stands(name, order):
            self.outcomes[name] = outcome
        self._announce()

    async def _undo(self, name: str, order: ModelOrder) -> None:
        """A load that failed on another worker is withdrawn, and may have succeeded here."""
        if not order.load or name in self.seen or self._in_force.pop(name, "") != order.revision:
            return
        if not (self._wanted_before.pop(name, True) or self._desired.wants(name)) and name in self._models:
            await self._loader.unload(name)
        elif order.config and name in self._sources.artifacts:
            await self._loader.load([name], {name: None})

    async def _owners_problem(self, name: str, order: ModelOrder) -> str:
        """A bare worker goes after those with repositories, which by then have shared what the order is about."""
        if (fleet := self._sources.fleet) is None or not fleet.is_bare:
            return ""

        def outcomes() -> list[Outcome | None]:
            reported = (owner.outcomes.get(name) for owner in fleet.shared.owners if owner.takes_orders)
            return [each if each and each.revision == order.revision else None for each in reported]

        await tasks.poll_until(lambda: all(outcomes()) or not self._stands(name, order), math.inf)
        if not self._stands(name, order):
            return "the order was withdrawn"
        return next((each.problem for each in outcomes() if each and each.found and each.problem), "")

    def _stands(self, name: str, order: ModelOrder) -> bool:
        return order.revision in self.seen.get(name, "")

"""Carries out the fleet's orders to load and unload, and reports how each went."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelOrder, Outcome
from inferbus.system import tasks
from inferbus.system.errors import InferError, LoadError, quoted
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.reporter import Reporter
from inferbus_workers.loading.desired_state import override_of
from inferbus_workers.loading.loader import Loader, Override
from inferbus_workers.sources.catalog import Sources

if TYPE_CHECKING:
    from inferbus_workers.sources.fleet import FleetSource

log = logging.getLogger(__name__)


class Stock(NamedTuple):
    """The models that an order may name."""

    sources: Sources
    fleet: "FleetSource | None"
    scan: Callable[[], Awaitable[None]]
    share: Callable[[Collection[str]], Awaitable[None]]
    wants: Callable[[str], bool]


class OrderReconciler:
    def __init__(
        self, models: dict[str, Model], stock: Stock, loader: Loader, registry: Registry, reporter: Reporter
    ) -> None:
        self.seen: dict[str, str] = {}  # each model's order, as text
        self._models, self._stock, self._fleet = models, stock, stock.fleet
        self._loader, self._registry, self._reporter = loader, registry, reporter
        self._is_explicit = False
        self._obeying = tasks.Pending()
        self._in_force: dict[str, str] = {}  # the revision of its last order that succeeded
        self._wanted_before: dict[str, bool] = {}  # its last order to load

    def start(self, is_explicit: bool) -> None:
        self._is_explicit = is_explicit
        self._registry.on_change.append(self._read_orders)
        self._read_orders()

    async def caught_up(self) -> None:
        while self._obeying:
            await asyncio.wait(list(self._obeying))

    async def stop(self) -> None:
        if self._read_orders in self._registry.on_change:
            self._registry.on_change.remove(self._read_orders)
        self._reporter.takes_orders = False
        await tasks.cancel(*self._obeying)

    def has_obeyed(self, name: str) -> bool:
        if (order := self.standing_order(name)) is None:
            return not self._obeying
        outcome = self._reporter.outcomes.get(name)
        return outcome is not None and outcome.revision == order.revision and not (outcome.found and outcome.problem)

    def standing_order(self, name: str) -> ModelOrder | None:
        text = self._registry.catalog.orders.get(orders.MODEL_PREFIX + name) if self._reporter.takes_orders else None
        return ModelOrder.model_validate_json(text) if text else None

    async def standing_override(self, name: str) -> Override | None:
        order = self.standing_order(name)
        return await override_of(self._registry, name, order) if order and order.load else None

    def _read_orders(self) -> None:
        # A worker without a repository takes the mode of those that have one.
        if not self._reporter.takes_orders:
            if not (self._is_explicit or (self._fleet and self._fleet.is_bare and self._fleet.shared.takes_orders)):
                return
            self._reporter.takes_orders = True
            self._reporter.note_state_change()
        prefix = orders.MODEL_PREFIX
        current = {
            key[len(prefix) :]: text for key, text in self._registry.catalog.orders.items() if key.startswith(prefix)
        }
        fresh = {
            name: ModelOrder.model_validate_json(text) for name, text in current.items() if self.seen.get(name) != text
        }
        for name in self.seen.keys() - current.keys():
            self._reporter.outcomes.pop(name, None)
            self._obeying.spawn(self._undo(name, ModelOrder.model_validate_json(self.seen[name])))
        self.seen = current
        if fresh:
            self._obeying.spawn(self._obey_in_turn(fresh))

    async def _obey_in_turn(self, fresh: Mapping[str, ModelOrder]) -> None:
        if any(order.load for order in fresh.values()):
            await self._stock.scan()
        for name in sorted(fresh, key=lambda name: fresh[name].placed_ns):
            self._obeying.spawn(self._obey(name, fresh[name]))

    async def _obey(self, name: str, order: ModelOrder) -> None:
        outcome = Outcome(revision=order.revision)
        if not self._stands(name, order):
            return
        if not order.load:
            if name in self._models:
                await self._loader.unload(name, order.with_dependents)
        elif problem := await self._owners_problem(name, order):
            outcome.problem = problem
        elif not (order.has_files or name in self._stock.sources.artifacts):
            outcome.problem, outcome.found = "it is not in the model repository", False
        elif self._in_force.get(name) != order.revision:  # a failed order's predecessor comes back
            self._wanted_before[name] = self._models.setdefault(name, Model(name, None)).wanted
            try:
                override = await override_of(self._registry, name, order)
                outcome.problem = (await self._loader.load([name], {name: override})).get(name, "")
            except (LoadError, InferError, OSError) as error:
                outcome.problem = str(error)
                log.error("cannot load model %s as it was ordered: %s", quoted(name), error)
            await self._stock.share(() if outcome.problem else self._loader.steps.reachable_from(name))
        if not outcome.problem:
            self._in_force[name] = order.revision
        if self._stands(name, order):
            self._reporter.outcomes[name] = outcome
        self._reporter.note_state_change()

    async def _undo(self, name: str, order: ModelOrder) -> None:
        """A load that failed on another worker is withdrawn, and may have succeeded here."""
        if not order.load or name in self.seen or self._in_force.pop(name, "") != order.revision:
            return
        if not (self._wanted_before.pop(name, True) or self._stock.wants(name)) and name in self._models:
            await self._loader.unload(name)
        elif order.config and name in self._stock.sources.artifacts:
            await self._loader.load([name], {name: None})

    async def _owners_problem(self, name: str, order: ModelOrder) -> str:
        """A bare worker goes after those with repositories, which by then have shared what the order is about."""
        if (fleet := self._fleet) is None or not fleet.is_bare:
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

"""Keeps a worker's models as they are wanted: by the fleet's orders in explicit mode, and by the repository in poll."""

import asyncio
import math
from collections.abc import Collection, Coroutine, Mapping, Sequence
from typing import Any

from inferbus import tasks
from inferbus.errors import InferError, LoadError
from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelOrder, Outcome
from inferbus_workers.arrivals import Arrivals, Wishes
from inferbus_workers.loader import Loader, Override
from inferbus_workers.model import Model
from inferbus_workers.overrides import override_of
from inferbus_workers.reporter import Reporter
from inferbus_workers.sources.base import SETTLE_S
from inferbus_workers.sources.merged import Sources

RESCAN_S = 2  # of folders in explicit mode, for the index


class Control:
    def __init__(
        self, models: dict[str, Model], sources: Sources, loader: Loader, registry: Registry, reporter: Reporter
    ) -> None:
        self._models = models
        self._sources = sources
        self._loader = loader
        self._registry = registry
        self._reporter = reporter
        self._tasks: set[asyncio.Task[None]] = set()
        self._obeying: set[asyncio.Task[None]] = set()
        self._seen: dict[str, str] = {}  # each model's order, as text
        self._in_force: dict[str, str] = {}  # the revision of its last order that succeeded
        self._wanted_before: dict[str, bool] = {}  # its last order to load
        self._stamps: dict[str, int | None] = {}
        self._mode = "none"
        self._asked: Collection[str] | None = None
        self._first: set[str] = set()  # what the flags ask for, of the models in the repositories at the start
        sources.on_change.append(self._take_offers)
        self._fleet = fleet = sources.join_fleet(reporter.id, registry, reporter.note_state_change)
        wishes = Wishes(self._wants, self._standing_override)
        self._arrivals = Arrivals(models, loader, fleet, wishes, reporter.note_state_change) if fleet else None
        reporter.fleet = fleet.record if fleet else None

    async def start(self, mode: str, asked: Sequence[str] | None) -> Sequence[str]:
        """Find the models, and give the names of those to load first. The fleet's begin to load by themselves."""
        self._mode, self._asked = mode, asked
        await self._sources.start()
        self._first = set(self._sources.own if asked is None else asked)
        if self._fleet is not None:
            await self._fleet.start()
            await self._share(self._sources.own)
            self._fleet.begin_sharing(self.rescan)
        if mode == "poll":
            self._stamps = await self._read_stamps()
        # From now, since a model may load another as it starts.
        self._registry.on_change.append(self._read_orders)
        self._read_orders()
        if self._arrivals is not None:
            self._arrivals.start()
        if self._fleet is not None and self._fleet.is_bare:
            return []
        names = [name for name in (self._sources.own if asked is None else asked) if not self._is_from_fleet(name)]
        return [name for name in names if (order := self._standing_order(name)) is None or order.load]

    def follow(self, poll_s: float) -> None:
        """Once the first models have loaded."""
        if self._mode == "poll":
            self._keep(self._keep_polling(poll_s))
        elif self._mode == "explicit":
            self._keep(self._keep_scanning(RESCAN_S, buckets=False))
            self._keep(self._keep_scanning(poll_s, buckets=True))

    async def caught_up(self) -> None:
        """Returns once the fleet's models and orders have been tried too. A failure does not stop this worker."""
        while self._obeying:
            await asyncio.wait(list(self._obeying))
        if self._arrivals is not None:
            await self._arrivals.caught_up()

    async def rescan(self, name: str) -> None:
        """Look again for a model's files, wherever they come from, since it is about to load."""
        await self._sources.refresh()
        await self._share([name])
        if self._fleet is not None:
            await self._fleet.shared.rescan(name)

    async def stop(self) -> None:
        if self._read_orders in self._registry.on_change:
            self._registry.on_change.remove(self._read_orders)
        self._reporter.takes_orders, self._reporter.fleet = False, None
        await tasks.cancel(*self._tasks, *self._obeying)
        if self._fleet is not None and self._arrivals is not None:
            await self._arrivals.stop()
            await self._fleet.stop()

    def _keep(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := tasks.spawn(work))
        task.add_done_callback(self._tasks.discard)

    def _begin_obeying(self, work: Coroutine[Any, Any, None]) -> None:
        self._obeying.add(task := tasks.spawn(work))
        task.add_done_callback(self._obeying.discard)

    def _is_from_fleet(self, name: str) -> bool:
        return name in self._sources.offers and self._sources.offers[name].from_fleet

    def _standing_order(self, name: str) -> ModelOrder | None:
        text = self._registry.catalog.orders.get(orders.MODEL_PREFIX + name) if self._reporter.takes_orders else None
        return ModelOrder.model_validate_json(text) if text else None

    async def _standing_override(self, name: str) -> Override | None:
        order = self._standing_order(name)
        return await override_of(self._registry, name, order) if order and order.load else None

    def _wants(self, name: str) -> bool:
        order, offered = self._standing_order(name), name in self._sources.offers
        if order is not None:
            return order.load and (offered or order.has_files)
        if self._fleet is not None and name in self._fleet.pushed.offers:
            return True
        if self._fleet is not None and (shared := self._fleet.shared.offers.get(name)):
            return shared.share.load if self._mode != "explicit" else self._asked is None or name in self._asked
        return offered and self._loads_unasked(name)

    def _loads_unasked(self, name: str) -> bool:
        return self._mode == "poll" or name in self._first

    async def _share(self, names: Collection[str]) -> None:
        if self._fleet is not None and names:
            own = self._sources.own
            await self._fleet.sharer.share({x: (own[x], self._loads_unasked(x)) if x in own else None for x in names})

    def _read_orders(self) -> None:
        # A worker without a repository takes the mode of those that have one.
        if not self._reporter.takes_orders:
            if not (
                self._mode == "explicit" or (self._fleet and self._fleet.is_bare and self._fleet.shared.takes_orders)
            ):
                return
            self._reporter.takes_orders = True
            self._reporter.note_state_change()
        prefix = orders.MODEL_PREFIX
        current = {
            key[len(prefix) :]: text for key, text in self._registry.catalog.orders.items() if key.startswith(prefix)
        }
        fresh = {
            name: ModelOrder.model_validate_json(text) for name, text in current.items() if self._seen.get(name) != text
        }
        for name in self._seen.keys() - current.keys():
            self._reporter.outcomes.pop(name, None)
            self._begin_obeying(self._undo(name, ModelOrder.model_validate_json(self._seen[name])))
        self._seen = current
        if fresh:
            self._begin_obeying(self._obey_in_turn(fresh))

    async def _obey_in_turn(self, fresh: Mapping[str, ModelOrder]) -> None:
        if any(order.load for order in fresh.values()):
            await self._scan(buckets=True)
        for name in sorted(fresh, key=lambda name: fresh[name].placed_ns):
            self._begin_obeying(self._obey(name, fresh[name]))

    async def _obey(self, name: str, order: ModelOrder) -> None:
        outcome = Outcome(revision=order.revision)
        if order.revision not in self._seen.get(name, ""):
            return
        if not order.load:
            if name in self._models:
                await self._loader.unload(name, order.with_dependents)
        elif problem := await self._owners_problem(name, order):
            outcome.problem = problem
        elif not (order.has_files or name in self._sources.offers):
            outcome.problem, outcome.found = "it is not in the model repository", False
        elif self._in_force.get(name) != order.revision:  # a failed order's predecessor comes back
            self._wanted_before[name] = self._models.setdefault(name, Model(name, None)).wanted
            try:
                override = await override_of(self._registry, name, order)
                outcome.problem = (await self._loader.load([name], {name: override})).get(name, "")
            except (LoadError, InferError, OSError) as error:
                outcome.problem = str(error)
            await self._share(() if outcome.problem else self._loader.reachable_from(name))
        if not outcome.problem:
            self._in_force[name] = order.revision
        if order.revision in self._seen.get(name, ""):
            self._reporter.outcomes[name] = outcome
        self._reporter.note_state_change()

    async def _undo(self, name: str, order: ModelOrder) -> None:
        """A load that failed on another worker is withdrawn, and may have succeeded here."""
        if not order.load or name in self._seen or self._in_force.pop(name, "") != order.revision:
            return
        if not (self._wanted_before.pop(name, True) or self._wants(name)) and name in self._models:
            await self._loader.unload(name)
        elif order.config and name in self._sources.offers:
            await self._loader.load([name], {name: None})

    async def _owners_problem(self, name: str, order: ModelOrder) -> str:
        """A bare worker goes after those with repositories, which by then have shared what the order is about."""
        if (fleet := self._fleet) is None or not fleet.is_bare:
            return ""

        def outcomes() -> list[Outcome | None]:
            reported = (owner.outcomes.get(name) for owner in fleet.shared.owners if owner.takes_orders)
            return [each if each and each.revision == order.revision else None for each in reported]

        await tasks.poll_until(lambda: all(outcomes()) or order.revision not in self._seen.get(name, ""), math.inf)
        if order.revision not in self._seen.get(name, ""):
            return "the order was withdrawn"
        return next((each.problem for each in outcomes() if each and each.found and each.problem), "")

    async def _scan(self, buckets: bool) -> None:
        await self._sources.refresh(buckets)
        self._take_offers()
        if self._fleet is not None and self._mode == "explicit":
            await self._share(self._fleet.sharer.names ^ self._sources.own.keys())

    def _take_offers(self) -> None:
        offers = self._sources.offers
        for name in [*offers, *self._models]:
            if name not in self._models:
                self._models[name] = Model(name, None)
            if self._models[name].offer != offers.get(name):
                self._models[name].offer = offers.get(name)
                self._reporter.note_state_change()
        self._forget_departed()

    def _forget_departed(self) -> None:
        for name, model in list(self._models.items()):
            if not (model.offer or model.versions or model.lock.locked() or name in self._seen or name in self._stamps):
                del self._models[name]
                self._reporter.note_state_change()

    async def _keep_scanning(self, every_s: float, buckets: bool) -> None:
        while True:
            await asyncio.sleep(every_s)
            await self._scan(buckets)

    async def _keep_polling(self, every_s: float) -> None:
        while True:
            await asyncio.sleep(every_s)
            await self._scan(buckets=True)
            for name, offer in self._sources.own.items():
                if offer.stalled and self._models[name].problem:  # so that it is tried again
                    self._stamps[name] = 0
            if (first := await self._read_stamps()) != self._stamps:
                await asyncio.sleep(SETTLE_S)
                second = await self._read_stamps()
                await self._follow({name: stamp for name, stamp in second.items() if first.get(name) == stamp})

    async def _follow(self, settled: dict[str, int | None]) -> None:
        changed = [name for name, stamp in settled.items() if stamp != self._stamps.get(name)]
        self._stamps = {name: stamp for name, stamp in (self._stamps | settled).items() if stamp is not None}
        await self._share(changed)
        for name in changed:
            if settled[name] is None and name in self._models and not self._is_from_fleet(name):
                await self._loader.unload(name)
        # A model that failed may have lacked only another: a step, or one that it calls as it starts.
        failed = [name for name in self._stamps if self._models[name].problem] if changed else []
        present = [name for name in {*changed, *failed} if settled.get(name) is not None]
        await self._loader.load([name for name in present if not self._is_from_fleet(name)])

    async def _read_stamps(self) -> dict[str, int | None]:
        own = self._sources.own
        return {name: await own[name].stamp() if name in own else None for name in {*own, *self._stamps}}

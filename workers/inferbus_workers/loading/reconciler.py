"""Keeps a worker's models as they are wanted: by the fleet's orders in explicit mode, and by the repository in poll."""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial

from inferbus.registry.base import Registry
from inferbus.system import tasks
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.reporter import Reporter
from inferbus_workers.loading.fleet_reconciler import FleetReconciler, Wishes
from inferbus_workers.loading.loader import Loader
from inferbus_workers.loading.order_reconciler import OrderReconciler, Stock
from inferbus_workers.sources.base import SETTLE_S
from inferbus_workers.sources.catalog import Sources

RESCAN_S = 2  # of folders in explicit mode, for the index


class ModelReconciler:
    def __init__(
        self, models: dict[str, Model], sources: Sources, loader: Loader, registry: Registry, reporter: Reporter
    ) -> None:
        self._models = models
        self._sources = sources
        self._loader = loader
        self._reporter = reporter
        self._tasks = tasks.Pending()
        self._stamps: dict[str, int | None] = {}
        self._mode = "none"
        self._asked: Collection[str] | None = None
        self._first: set[str] = set()  # what the flags ask for, of the models in the repositories at the start
        sources.on_change.append(self._take_artifacts)
        self._fleet = fleet = sources.join_fleet(reporter.id, registry, reporter.note_state_change)
        stock = Stock(sources, fleet, partial(self._scan, buckets=True), self._share, self._wants)
        self._orders = loader.orders = OrderReconciler(models, stock, loader, registry, reporter)
        wishes = Wishes(self._wants, self._orders.standing_override)
        self._arrivals = FleetReconciler(models, loader, fleet, wishes, reporter.note_state_change) if fleet else None
        if fleet is not None:
            reporter.fleet, fleet.sharer.copy_of = fleet.record, loader.copy_of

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
        self._orders.start(mode == "explicit")  # from now, since a model may load another as it starts
        if self._arrivals is not None:
            self._arrivals.start()
        if self._fleet is not None and self._fleet.is_bare:
            return []
        names = [name for name in (self._sources.own if asked is None else asked) if not self._is_from_fleet(name)]
        orders = {name: self._orders.standing_order(name) for name in names}
        return [name for name, order in orders.items() if order is None or (order.load and not order.config)]

    def follow(self, poll_s: float) -> None:
        """Once the first models have loaded."""
        if self._mode == "poll":
            self._tasks.spawn(self._keep_polling(poll_s))
        elif self._mode == "explicit":
            self._tasks.spawn(self._keep_scanning(RESCAN_S, buckets=False))
            self._tasks.spawn(self._keep_scanning(poll_s, buckets=True))

    async def caught_up(self) -> None:
        """Returns once the fleet's models and orders have been tried too. A failure does not stop this worker."""
        await self._orders.caught_up()
        if self._arrivals is not None:
            await self._arrivals.caught_up()

    def wish_for(self, name: str) -> object:
        """What pushes and orders say of a model, if anything."""
        order, pushed = self._orders.standing_order(name), self._fleet and self._fleet.pushed.artifacts.get(name)
        is_on_trial = self._fleet is not None and name in self._fleet.pushed.trial.models
        return (order, pushed, is_on_trial) if order or pushed else None

    def is_as_wished(self, name: str) -> bool:
        """Whether those have been acted on."""
        return self._orders.has_obeyed(name) and not (self._arrivals and self._arrivals.is_busy_with(name))

    async def rescan(self, name: str) -> None:
        """Look again for a model's files, wherever they come from, since it is about to load."""
        await self._sources.refresh()
        await self._share([name], asked=False)
        if self._fleet is not None:
            await self._fleet.shared.rescan(name)

    async def stop(self) -> None:
        self._reporter.fleet = None
        await asyncio.gather(self._orders.stop(), tasks.cancel(*self._tasks))
        if self._fleet is not None and self._arrivals is not None:
            await self._arrivals.stop()
            await self._fleet.stop()

    def _is_from_fleet(self, name: str) -> bool:
        return name in self._sources.artifacts and self._sources.artifacts[name].from_fleet

    def _wants(self, name: str) -> bool:
        order, offered = self._orders.standing_order(name), name in self._sources.artifacts
        if order is not None:
            return order.load and (offered or order.has_files)
        if self._fleet is not None and name in self._fleet.pushed.artifacts:
            return True
        if self._fleet is not None and (shared := self._fleet.shared.artifacts.get(name)):
            return shared.share.load if self._mode != "explicit" else self._asked is None or name in self._asked
        return offered and self._loads_unasked(name)

    def _loads_unasked(self, name: str) -> bool:
        return self._mode == "poll" or name in self._first

    async def _share(self, names: Collection[str], asked: bool = True) -> None:
        if self._fleet is not None and names:
            own = self._sources.own
            artifacts = {name: (own[name], self._loads_unasked(name)) if name in own else None for name in names}
            await self._fleet.sharer.share(artifacts, asked)

    async def _scan(self, buckets: bool) -> None:
        await self._sources.refresh(buckets)
        self._take_artifacts()
        if self._fleet is not None and self._mode == "explicit":
            await self._share(self._fleet.sharer.names ^ self._sources.own.keys())

    def _take_artifacts(self) -> None:
        artifacts = self._sources.artifacts
        for name in [*artifacts, *self._models]:
            if name not in self._models:
                self._models[name] = Model(name, None)
            if self._models[name].artifact != artifacts.get(name):
                self._models[name].artifact = artifacts.get(name)
                self._reporter.note_state_change()
        self._forget_departed()

    def _forget_departed(self) -> None:
        for name, model in list(self._models.items()):
            is_named = name in self._orders.seen or name in self._stamps
            if not (model.artifact or model.versions or model.lock.locked() or is_named):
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
            for name, artifact in self._sources.own.items():
                if artifact.stalled and self._models[name].problem:  # so that it is tried again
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

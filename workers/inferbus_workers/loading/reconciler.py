"""Makes a worker's loaded models match the desired state.

It follows the repositories itself. `OrderReconciler` carries out load orders, and `FleetReconciler` follows pushes and
other workers' models.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from inferbus.registry.base import Registry
from inferbus.registry.records import Outcome
from inferbus.system import tasks
from inferbus_workers.fleet.model import Model
from inferbus_workers.loading.desired_state import DesiredState
from inferbus_workers.loading.fleet_reconciler import FleetReconciler
from inferbus_workers.loading.loader import Loader
from inferbus_workers.loading.order_reconciler import OrderReconciler
from inferbus_workers.sources.base import SETTLE_S
from inferbus_workers.sources.catalog import Sources

RESCAN_S = 2  # of folders in explicit mode, for the index


class ModelReconciler:
    def __init__(
        self,
        models: dict[str, Model],
        new_model: Callable[[str], Model],
        sources: Sources,
        desired: DesiredState,
        loader: Loader,
        registry: Registry,
        announce: Callable[[], None],
    ) -> None:
        """Only this adds to `models` and removes from it. `announce` has the worker's record sent."""
        self._models, self._new_model, self._announce = models, new_model, announce
        self._sources, self._fleet, self._desired, self._loader = sources, sources.fleet, desired, loader
        self._tasks = tasks.Pending()
        self._stamps: dict[str, int | None] = {}
        scan = partial(self._scan, buckets=True)
        self._orders = OrderReconciler(models, sources, desired, loader, registry, scan, self._add_model, announce)
        self._from_fleet = FleetReconciler(models, desired, loader, self._fleet) if self._fleet else None
        sources.on_change.append(self._take_artifacts)

    @property
    def outcomes(self) -> Mapping[str, Outcome]:
        """Of each model's last order."""
        return self._orders.outcomes

    async def start(self, asked: Sequence[str] | None) -> Sequence[str]:
        """Find the models, and give the names of those to load first. The fleet's begin to load by themselves."""
        await self._sources.start()
        self._desired.ask_for(asked)
        if self._fleet is not None:
            await self._fleet.start()
            await self._desired.share(self._sources.own)
            self._fleet.begin_sharing(self.rescan)
        if self._desired.mode == "poll":
            self._stamps = await self._read_stamps()
        self._orders.start()  # from now, since a model may load another as it starts
        if self._from_fleet is not None:
            self._from_fleet.start()
        if self._fleet is not None and self._fleet.is_bare:
            return []
        names = [name for name in (self._sources.own if asked is None else asked) if not self._is_from_fleet(name)]
        orders = {name: self._desired.standing_order(name) for name in names}
        return [name for name, order in orders.items() if order is None or (order.load and not order.config)]

    def follow(self, poll_s: float) -> None:
        """Once the first models have loaded."""
        if self._desired.mode == "poll":
            self._tasks.spawn(self._keep_polling(poll_s))
        elif self._desired.mode == "explicit":
            self._tasks.spawn(self._keep_scanning(RESCAN_S, buckets=False))
            self._tasks.spawn(self._keep_scanning(poll_s, buckets=True))

    async def caught_up(self) -> None:
        """Returns once the fleet's models and orders have been tried too. A failure does not stop this worker."""
        await self._orders.caught_up()
        if self._from_fleet is not None:
            await self._from_fleet.caught_up()

    def is_up_to_date(self, name: str) -> bool:
        """Whether a model's pushes and orders have been acted on."""
        return self._orders.has_applied(name) and not (self._from_fleet and self._from_fleet.is_busy_with(name))

    async def rescan(self, name: str) -> None:
        """Look again for a model's files, wherever they come from, since it is about to load."""
        await self._sources.refresh()
        await self._desired.share([name], asked=False)
        if self._fleet is not None:
            await self._fleet.shared.rescan(name)

    async def stop(self) -> None:
        await asyncio.gather(self._orders.stop(), tasks.cancel(*self._tasks))
        if self._fleet is not None and self._from_fleet is not None:
            await self._from_fleet.stop()
            await self._fleet.stop()

    def _is_from_fleet(self, name: str) -> bool:
        return name in self._sources.artifacts and self._sources.artifacts[name].from_fleet

    async def _scan(self, buckets: bool) -> None:
        await self._sources.refresh(buckets)
        self._take_artifacts()
        if self._fleet is not None and self._desired.mode == "explicit":
            await self._desired.share(self._fleet.sharer.names ^ self._sources.own.keys())

    def _take_artifacts(self) -> None:
        artifacts = self._sources.artifacts
        for name in [*artifacts, *self._models]:
            if self._add_model(name).use_artifact(artifacts.get(name)):
                self._announce()
        self._forget_departed()

    def _add_model(self, name: str) -> Model:
        if name not in self._models:
            self._models[name] = self._new_model(name)
        return self._models[name]

    def _forget_departed(self) -> None:
        for name, model in list(self._models.items()):
            is_named = name in self._orders.seen or name in self._stamps
            if not (model.artifact or model.versions or model.lock.locked() or is_named):
                del self._models[name]
                self._announce()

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
        await self._desired.share(changed)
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

"""Keeps a worker's models as they are wanted: by the fleet's orders in explicit mode, and by the repository in poll."""

import asyncio
import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from inferbus import tasks
from inferbus.config.as_json import config_from_json
from inferbus.errors import InferError, LoadError
from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelOrder, Outcome
from inferbus_workers.loader import Loader, Override
from inferbus_workers.model import Model
from inferbus_workers.reporter import Reporter
from inferbus_workers.sources.merged import Sources

log = logging.getLogger(__name__)

RESCAN_S = 2  # in explicit mode, for the index
SETTLE_S = 0.25  # how long a model's files must rest before they are taken as whole


class Control:
    def __init__(
        self,
        models: dict[str, Model],
        sources: Sources,
        loader: Loader,
        registry: Registry,
        reporter: Reporter,
    ) -> None:
        self._models = models
        self._sources = sources
        self._loader = loader
        self._registry = registry
        self._reporter = reporter
        self._tasks: set[asyncio.Task[None]] = set()
        self._seen: dict[str, str] = {}  # each model's order, as text
        self._in_force: dict[str, str] = {}  # the revision of its last order that succeeded
        self._stamps: dict[str, int | None] = {}
        self._mode = "none"
        sources.on_change.append(self._take_offers)

    async def start(self, mode: str, asked: Sequence[str] | None) -> Sequence[str]:
        """Find the models, and give the names of those to load first."""
        self._mode = mode
        await self._sources.start()
        if mode == "explicit":  # from now, since a model may load another as it starts
            self._reporter.takes_orders = True
            self._registry.on_change.append(self._read_orders)
            self._keep(tasks.spawn(self._keep_scanning()))
        elif mode == "poll":
            self._stamps = await self._read_stamps()
        return list(self._models) if asked is None else asked

    def follow(self, poll_s: float) -> None:
        """Once the first models have loaded."""
        if self._mode == "poll":
            self._keep(tasks.spawn(self._keep_polling(poll_s)))

    async def stop(self) -> None:
        if self._reporter.takes_orders:
            self._registry.on_change.remove(self._read_orders)
            self._reporter.takes_orders = False
        await tasks.cancel(*self._tasks)

    def _keep(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _read_orders(self) -> None:
        prefix = orders.MODEL_PREFIX
        current = {
            key[len(prefix) :]: text for key, text in self._registry.catalog.orders.items() if key.startswith(prefix)
        }
        fresh = {
            name: ModelOrder.model_validate_json(text) for name, text in current.items() if self._seen.get(name) != text
        }
        for name in self._seen.keys() - current.keys():
            self._reporter.outcomes.pop(name, None)
        self._seen = current
        for name in sorted(fresh, key=lambda name: fresh[name].placed_ns):
            self._keep(tasks.spawn(self._obey(name, fresh[name])))

    async def _obey(self, name: str, order: ModelOrder) -> None:
        await self._scan()
        outcome, model = Outcome(revision=order.revision), self._models.get(name)
        if not order.load:
            if model is not None:
                await self._loader.unload(name, order.with_dependents)
        elif not (order.has_files or (model and model.offer)):
            outcome.problem, outcome.found = "it is not in the model repository", False
        elif self._in_force.get(name) != order.revision:  # a failed order's predecessor comes back
            self._models.setdefault(name, Model(name, None))
            try:
                override = await self._override(name, order)
                outcome.problem = (await self._loader.load([name], {name: override})).get(name, "")
            except (LoadError, InferError, OSError) as error:
                outcome.problem = str(error)
        if not outcome.problem:
            self._in_force[name] = order.revision
        if order.revision in self._seen.get(name, ""):
            self._reporter.outcomes[name] = outcome
        self._reporter.note_state_change()

    async def _override(self, name: str, order: ModelOrder) -> Override | None:
        if not order.config:
            return None
        try:
            fields = json.loads(order.config)
        except (ValueError, RecursionError) as error:
            raise LoadError(f"the config override is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise LoadError("the config override must be a JSON object")
        config = config_from_json(fields)
        if not order.has_files:
            return Override(config)
        scratch, files = tempfile.TemporaryDirectory(prefix="inferbus-"), await orders.read_files(self._registry, order)
        await asyncio.to_thread(_write_files, Path(scratch.name, name), files)
        return Override(config, scratch)

    async def _scan(self) -> None:
        await self._sources.refresh()
        self._take_offers()

    def _take_offers(self) -> None:
        offers = self._sources.offers
        for name in [*offers, *self._models]:
            model = self._models.setdefault(name, Model(name, None))
            if model.offer != offers.get(name):
                model.offer = offers.get(name)
                self._reporter.note_state_change()
        for name, model in list(self._models.items()):
            if not (model.offer or model.versions or model.lock.locked() or name in self._seen or name in self._stamps):
                del self._models[name]
                self._reporter.note_state_change()

    async def _keep_scanning(self) -> None:
        while True:
            await asyncio.sleep(RESCAN_S)
            await self._scan()

    async def _keep_polling(self, every_s: float) -> None:
        while True:
            await asyncio.sleep(every_s)
            await self._scan()
            if (first := await self._read_stamps()) != self._stamps:
                await asyncio.sleep(SETTLE_S)
                second = await self._read_stamps()
                await self._follow({name: stamp for name, stamp in second.items() if first.get(name) == stamp})

    async def _follow(self, settled: dict[str, int | None]) -> None:
        changed = [name for name, stamp in settled.items() if stamp != self._stamps.get(name)]
        self._stamps = {name: stamp for name, stamp in (self._stamps | settled).items() if stamp is not None}
        for name in [name for name in changed if settled[name] is None]:
            await self._loader.unload(name)
        # A model that failed may have lacked only another: a step, or one that it calls as it starts.
        failed = [name for name in self._stamps if self._models[name].problem] if changed else []
        await self._loader.load([name for name in {*changed, *failed} if settled.get(name) is not None])

    async def _read_stamps(self) -> dict[str, int | None]:
        offers = {name: model.offer for name, model in self._models.items() if model.offer or name in self._stamps}
        return {name: await offer.stamp() if offer else None for name, offer in offers.items()}


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    for relative, data in files.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_bytes(data)

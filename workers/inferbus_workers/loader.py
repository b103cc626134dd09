"""Loads models from their folders, and the steps of an ensemble before the ensemble."""

import asyncio
import copy
import logging
from collections.abc import Callable, Iterable, Mapping

from inferbus import tasks
from inferbus.bus.base import Bus
from inferbus.config.rules import check_config, check_instances, is_ensemble
from inferbus.errors import LoadError, quoted
from inferbus.memory.pool import Pool
from inferbus_workers.ensemble.graph import Step, steps_of
from inferbus_workers.ensemble.scheduler import EnsembleScheduler
from inferbus_workers.instance.group import InstanceGroup
from inferbus_workers.model import Model
from inferbus_workers.repository import ModelSource, labels_of, read_model
from inferbus_workers.scheduler import BatchScheduler
from inferbus_workers.statistics import Statistics
from inferbus_workers.support import ignored_fields, refuse_unsupported
from inferbus_workers.version import ServedVersion

log = logging.getLogger(__name__)

MIN_LOADS_AT_ONCE = 4


class Loader:
    def __init__(
        self,
        models: Mapping[str, Model],
        bus: Bus,
        pool: Pool,
        cores: int,
        on_state_change: Callable[[], None],
        on_count: Callable[[], None],
    ) -> None:
        self._models = models
        self._bus = bus
        self._pool = pool
        self._cores = cores
        self._on_state_change = on_state_change
        self._on_count = on_count
        self._slots = asyncio.Semaphore(max(MIN_LOADS_AT_ONCE, cores))
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._steps: dict[str, set[str]] = {}
        self.failures: dict[str, str] = {}

    async def load(self, names: Iterable[str]) -> None:
        """Returns once each model serves, or is among `failures`."""
        if loads := [self._start_loading(name) for name in names]:
            await asyncio.wait(loads)

    async def cancel(self) -> None:
        await tasks.cancel(*self._loads.values())

    def _start_loading(self, name: str) -> asyncio.Task[None]:
        if name not in self._loads:
            self._models[name].wanted = True
            self._loads[name] = tasks.spawn(self._load_model(self._models[name]))
        return self._loads[name]

    async def _load_model(self, model: Model) -> None:
        versions: list[ServedVersion] = []
        try:
            sources = read_model(model.name, model.folder)
            model.expected_versions = [source.version for source in sources]
            self._on_state_change()
            for source in sources:
                for field in ignored_fields(source.config):
                    log.warning("%s: %s has no effect in this release", source.config_path, field)
                versions.append(await self._load_version(model, source, source.version))
            await model.serve(versions, self._bus)
            log.info("loaded model %s, version %s", quoted(model.name), ", ".join(map(str, model.expected_versions)))
        except BaseException as error:
            await asyncio.gather(*(version.stop() for version in versions))
            if not isinstance(error, Exception):
                raise
            expected = isinstance(error, LoadError)
            reason = self.failures[model.name] = str(error) if expected else f"{model.folder}: {error!r}"
            log.error("cannot load model %s: %s", quoted(model.name), reason, exc_info=not expected)
            model.give_up(reason)
        self._on_state_change()

    async def _load_version(self, model: Model, source: ModelSource, number: int) -> ServedVersion:
        statistics = Statistics(self._on_count)
        with source.blamed():
            refuse_unsupported(source.config)
            check_instances(source.config)
        if is_ensemble(source.config):
            config, labels = copy.deepcopy(source.config), labels_of(source, source.config)
            with source.blamed():
                check_config(config)
                parts = await self._load_steps(model, steps_of(config))
                return EnsembleScheduler(number, config, labels, statistics, self._bus, parts)
        labels = labels_of(source, source.config)
        instances = InstanceGroup(source, number, self._cores, self._pool, self._on_state_change)
        async with self._slots:
            await instances.start()
        return BatchScheduler(number, instances, labels, statistics, self._bus)

    async def _load_steps(self, ensemble: Model, steps: list[Step]) -> dict[Step, ServedVersion]:
        self._steps[ensemble.name] = {step.model for step in steps}
        for step in steps:
            if step.model not in self._models:
                raise LoadError(f"{step} is not in the model repository")
            if ensemble.name in self._reachable_from(step.model):
                raise LoadError(f"{step} leads back to this ensemble")
        await self.load(self._steps[ensemble.name])
        parts = {}
        for step in steps:
            model = self._models[step.model]
            if step.model in self.failures:
                raise LoadError(f"{step} did not load: {self.failures[step.model]}")
            if (part := model.find_version(step.version)) is None:
                raise LoadError(f"{step} asks for version {step.version}; that model serves {sorted(model.versions)}")
            parts[step] = part
            ensemble.depth = max(ensemble.depth, model.depth + 1)
        return parts

    def _reachable_from(self, name: str) -> set[str]:
        reached, frontier = set[str](), {name}
        while frontier:
            reached |= frontier
            frontier = {step for each in frontier for step in self._steps.get(each, ())} - reached
        return reached

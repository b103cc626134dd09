"""Makes one version of a model ready to serve, now or when it is first needed."""

import asyncio
import copy
import dataclasses
import logging
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from inferbus.config.problems import ConfigError
from inferbus.config.rules import check_config, check_instances, is_ensemble
from inferbus.protocol.messages import Pins
from inferbus.registry.base import Registry
from inferbus.system.errors import LoadError
from inferbus_workers.cache.lookup import ResponseCache
from inferbus_workers.ensemble.scheduler import EnsembleScheduler, FindStepModel
from inferbus_workers.executor.worker_context import WorkerContext
from inferbus_workers.fleet.lazy_version import LazyVersion, Role
from inferbus_workers.fleet.memory_budget import MemoryBudget
from inferbus_workers.fleet.model import Model
from inferbus_workers.loading.fingerprint import confirmed, fingerprint_of, sample_of, stamps_of
from inferbus_workers.loading.unsupported import ignored_fields, refuse_unsupported
from inferbus_workers.parameters.drift import read_drift_policy
from inferbus_workers.parameters.placement import read_placement
from inferbus_workers.repository.callees import Callees, are_serving
from inferbus_workers.repository.folders import ModelSource, files_of, is_hidden, labels_of, last_change
from inferbus_workers.scheduling.loaded_version import LoadedVersion
from inferbus_workers.scheduling.version import ServedVersion, VersionSetup
from inferbus_workers.sources.base import Checkout, Files
from inferbus_workers.telemetry.drift.monitor import DriftMonitor
from inferbus_workers.telemetry.statistics import Statistics

log = logging.getLogger(__name__)

FIRST_OVERHEAD_BYTES = 32 * 2**20  # of a backend's process beside its model's files, until one has been measured


@dataclass(frozen=True)
class LoadOptions:
    config_name: str = ""
    at_once: int = 4
    retries: int = 0
    on_demand: bool = False  # for the models that do not say


class VersionBuilder:
    def __init__(
        self,
        context: WorkerContext,
        options: LoadOptions,
        memory_budget: MemoryBudget,
        role_of: Callable[[Model, LazyVersion], Role],
        registry: Registry,
        has_started: Callable[[], bool],
    ) -> None:
        """Once the worker `has_started`, every version is tried, so that a bad one never replaces a good one."""
        self._has_started = has_started
        self._context = context
        self._options = options
        self._memory_budget = memory_budget
        self._role_of = role_of
        self._registry = registry
        self._slots = asyncio.Semaphore(options.at_once)
        self._checkouts = weakref.WeakKeyDictionary[ServedVersion, Checkout]()
        self._overheads: dict[str, int] = {}  # by backend
        self._last_sizes = weakref.WeakKeyDictionary[Model, int]()  # what a version took when it last loaded

    async def build(
        self,
        model: Model,
        artifact: Files,
        source: ModelSource,
        find_step_model: FindStepModel,
        on_change: Callable[[], None],
    ) -> ServedVersion:
        """`source` may be from an outline. `on_change` tells when the result has loaded or unloaded by itself."""
        for path in ignored_fields(source.config):
            log.warning("%s: %s has no effect in this release", source.config_path, path)
        if source.config.response_cache.enable and self._context.cache is None:
            log.warning("%s: response_cache has no effect without --cache-config", source.config_path)
        with source.blamed():
            refuse_unsupported(source.config)
            check_instances(source.config)
            placement = read_placement(source.config)
        statistics = model.statistics_of(source.version)
        load = partial(self._load, model, artifact, source, statistics, find_step_model)
        if placement.on_demand is None:
            placement = dataclasses.replace(placement, on_demand=self._options.on_demand)
        if is_ensemble(source.config) or not (placement.on_demand or placement.replicas):
            return await load(model.resize)
        labels = labels_of(source, source.config)
        lazy = LazyVersion(
            source.version, source.config, labels, statistics, placement, partial(load, on_change), on_change
        )
        lazy.assign(self._role_of(model, lazy))
        needed = lazy.role is Role.KEPT or (lazy.role is Role.ON_DEMAND and self._has_started())
        if needed or not _describes_itself(source):
            await lazy.wake()
            if not needed:
                await lazy.sleep()
        return lazy

    async def _load(
        self,
        model: Model,
        artifact: Files,
        outlined: ModelSource,
        statistics: Statistics,
        find_step_model: FindStepModel,
        on_window_change: Callable[[], None],
    ) -> ServedVersion:
        began, store = time.monotonic(), self._context.cache
        checkout = await artifact.fetch([outlined.version])
        config_path = checkout.folder / outlined.config_path.relative_to(outlined.folder)
        source = dataclasses.replace(outlined, folder=checkout.folder, config_path=config_path)
        files = await asyncio.to_thread(files_of, source.folder, source.version)
        labels = labels_of(source, source.config)
        every_stamp = await asyncio.to_thread(stamps_of, source.folder, files)
        stamps = {path: stamp for path, stamp in every_stamp.items() if path not in checkout.made_by_model}
        supplied = [path for path in files if not (path in checkout.made_by_model and is_hidden(path, source.folder))]
        sample = await asyncio.to_thread(sample_of, source.folder, supplied, source.config)
        changed_at = checkout.changed_at or await asyncio.to_thread(last_change, outlined.folder, source.version)
        steps = frozenset(step.model_name for step in source.config.ensemble_scheduling.step)
        drift = read_drift_policy(source.config)
        setup = VersionSetup(
            self._context.tracer,
            None if store is None else ResponseCache(store, self._context.bus, self._are_serving),
            partial(DriftMonitor, self._registry, model.name, source.version, policy=drift) if drift else None,
            Callees(self._registry, steps) if steps else None,
            sample,
            on_window_change,
            changed_at,
        )
        reading = asyncio.create_task(fingerprint_of(source.folder, stamps, source.config))
        version: ServedVersion | None = None
        try:
            if is_ensemble(source.config):
                with source.blamed():
                    check_config(config := copy.deepcopy(source.config))
                    bus = self._context.bus
                    version = EnsembleScheduler(source.version, config, labels, statistics, bus, find_step_model, setup)
            else:
                size = sum(stamp.size for stamp in every_stamp.values())
                version = await self._start_within_memory(model, source, labels, statistics, setup, size)
            fingerprint = await asyncio.to_thread(confirmed, await reading, source.folder, stamps)
        except BaseException:
            reading.cancel()
            if version is not None:
                await version.stop()
            raise
        self._checkouts[version] = checkout
        version.finish_loading(fingerprint, source.config, time.monotonic() - began)
        return version

    def _are_serving(self, called: Pins) -> bool:
        return are_serving(called, self._registry.catalog)

    async def _start_within_memory(
        self,
        model: Model,
        source: ModelSource,
        labels: dict[str, list[str]],
        statistics: Statistics,
        setup: VersionSetup,
        files_bytes: int,
    ) -> ServedVersion:
        stated, backend = read_placement(source.config).memory_bytes, source.config.backend
        guess = self._last_sizes.get(model) or files_bytes + self._overheads.get(backend, FIRST_OVERHEAD_BYTES)
        async with self._slots, self._memory_budget.room_for(stated or guess):
            version = await self._start(source, labels, statistics, setup)
            version.note_memory(stated or guess, bool(stated))
            try:
                await self._memory_budget.measure(version)
            except BaseException:
                await version.stop()
                raise
        if version.pids and not stated:
            self._last_sizes[model], overhead = version.memory_bytes, max(0, version.memory_bytes - files_bytes)
            self._overheads[backend] = min(overhead, self._overheads.get(backend, overhead))
        return version

    async def _start(
        self, source: ModelSource, labels: dict[str, list[str]], statistics: Statistics, setup: VersionSetup
    ) -> ServedVersion:
        if not (self._context.completes_configs or source.config.output):
            with source.blamed():
                raise LoadError("it lists no output, and --disable-auto-complete-config leaves it so; list the tensors")
        return await LoadedVersion.start(source, self._context, labels, statistics, setup)


def _describes_itself(source: ModelSource) -> bool:
    """Whether clients can be told of its tensors before a backend has read its file."""
    try:
        check_config(copy.deepcopy(source.config))
    except ConfigError:
        return False
    return bool(source.config.input and source.config.output)

"""Loads, reloads and unloads models. An ensemble's steps load before it, and what has not changed is kept."""

import asyncio
import copy
import logging
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from inferbus import tasks
from inferbus.config.rules import check_config, check_instances, is_ensemble
from inferbus.errors import LoadError, quoted
from inferbus.protos import Message
from inferbus_workers.cache.lookup import ResponseCache, digest_of
from inferbus_workers.ensemble.graph import Step, steps_of
from inferbus_workers.ensemble.scheduler import EnsembleScheduler
from inferbus_workers.facilities import Facilities
from inferbus_workers.instance.group import InstanceGroup
from inferbus_workers.model import Model
from inferbus_workers.repository import ModelSource, files_of, labels_of, read_model
from inferbus_workers.scheduling.dynamic import DynamicScheduler
from inferbus_workers.scheduling.sequences import SequenceScheduler
from inferbus_workers.scheduling.version import ServedVersion
from inferbus_workers.sources.base import Checkout, Offer
from inferbus_workers.sources.folder import FolderOffer
from inferbus_workers.statistics import Statistics
from inferbus_workers.support import ignored_fields, refuse_unsupported

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Override:
    """What a load request brings in place of the repository's config, and perhaps of its files."""

    config: Message
    scratch: "tempfile.TemporaryDirectory[str] | None" = None


@dataclass(frozen=True)
class LoadOptions:
    config_name: str = ""
    at_once: int = 4
    retries: int = 0


@dataclass
class _Attempt:
    """Loads that were asked for together. Each model is tried once, however many ensembles need it."""

    loads: dict[str, "asyncio.Task[str]"] = field(default_factory=dict)
    overrides: Mapping[str, Override | None] = field(default_factory=dict)


class Loader:
    def __init__(
        self,
        models: Mapping[str, Model],
        facilities: Facilities,
        options: LoadOptions,
        new_statistics: Callable[[], Statistics],
    ) -> None:
        self._models = models
        self._facilities = facilities
        self._options = options
        self._new_statistics = new_statistics
        self._slots = asyncio.Semaphore(options.at_once)
        self._steps: dict[str, set[str]] = {}
        self._overrides: dict[str, Override | None] = {}
        self._origins = weakref.WeakKeyDictionary[ServedVersion, tuple[object, ...]]()  # also keeps scratch files
        self._checkouts = weakref.WeakKeyDictionary[ServedVersion, Checkout]()
        self._unloads: set[asyncio.Task[None]] = set()

    async def load(
        self, names: Iterable[str], overrides: Mapping[str, Override | None] | None = None
    ) -> dict[str, str]:
        """Returns once each model serves or has failed, with the reasons for those that have."""
        attempt = _Attempt(overrides=overrides or {})
        try:
            await asyncio.gather(*(self._load_once(name, attempt) for name in names))
        except BaseException:
            for load in attempt.loads.values():
                load.cancel()
            await asyncio.gather(*attempt.loads.values(), return_exceptions=True)
            raise
        return {name: load.result() for name, load in attempt.loads.items() if load.result()}

    async def unload(self, name: str, with_steps: bool = False) -> None:
        """Returns once the model takes no more requests. It finishes those that it has in the background."""
        model = self._models[name]
        await model.lock.acquire()
        steps = self._steps.pop(name, set())
        self._overrides.pop(name, None)
        model.wanted = False
        model.begin_unloading()
        self._rewire()
        self._unloads.add(unloading := tasks.spawn(self._finish_unloading(model, steps if with_steps else set())))
        unloading.add_done_callback(self._unloads.discard)

    async def cancel(self) -> None:
        await tasks.cancel(*self._unloads)

    def depth_of(self, name: str) -> int:
        """An ensemble is one deeper than its deepest step."""
        ensembles = self._models[name].ensembles if name in self._models else []
        return max(
            (1 + self.depth_of(step.model) for each in ensembles if not each.broken for step in each.steps), default=0
        )

    async def _finish_unloading(self, model: Model, steps: set[str]) -> None:
        try:
            await model.unload(self._facilities.bus)
        finally:
            model.lock.release()
        log.info("unloaded model %s", quoted(model.name))
        self._facilities.on_state_change()
        for step in steps - {step for others in self._steps.values() for step in others}:
            await self.unload(step, with_steps=True)

    def _load_once(self, name: str, attempt: _Attempt) -> "asyncio.Task[str]":
        if name not in attempt.loads:
            attempt.loads[name] = asyncio.create_task(self._load_model(self._models[name], attempt))
        return attempt.loads[name]

    async def _load_model(self, model: Model, attempt: _Attempt) -> str:
        async with model.lock:
            override = attempt.overrides.get(model.name, self._overrides.get(model.name))
            steps_before = self._steps.get(model.name)
            for _ in range(1 + self._options.retries):
                if not (problem := await self._try_loading(model, override, attempt)):
                    self._overrides[model.name] = override
                    break
            else:
                self._steps[model.name] = steps_before or set()
                model.give_up(problem)
            self._rewire()
            return problem

    async def _try_loading(self, model: Model, override: Override | None, attempt: _Attempt) -> str:
        versions: list[ServedVersion] = []
        before = set(model.versions.values())
        offer = model.offer
        if override and override.scratch:
            offer = FolderOffer(model.name, Path(override.scratch.name, model.name))
        if offer is None:
            log.error("cannot load model %s: it is not in the model repository", quoted(model.name))
            return "it is not in the model repository"
        try:
            config, config_name = override.config if override else None, self._options.config_name
            outline = await offer.outline()
            sources = read_model(model.name, outline.folder, config, config_name)
            model.begin_loading(numbers := [source.version for source in sources])
            self._facilities.on_state_change()
            if (checkout := await offer.fetch(numbers)).folder != outline.folder:
                sources = read_model(model.name, checkout.folder, config, config_name)
            await self._load_steps(model.name, sources, attempt)
            for source in sources:
                versions.append(await self._reuse_or_load(model, offer, source, override))
                self._checkouts.setdefault(versions[-1], checkout)
            await model.serve(versions, self._facilities.bus)
        except BaseException as error:
            await asyncio.gather(*(version.stop() for version in versions if version not in before))
            if not isinstance(error, Exception):
                raise
            expected = isinstance(error, LoadError)
            problem = str(error) if expected else f"{offer.where}: {error!r}"
            log.error("cannot load model %s: %s", quoted(model.name), problem, exc_info=not expected)
            return problem
        if set(versions) != before:
            log.info("loaded model %s, version %s", quoted(model.name), ", ".join(map(str, model.versions)))
        return ""

    async def _load_steps(self, name: str, sources: list[ModelSource], attempt: _Attempt) -> None:
        steps = {step.model: (step, source) for source in sources for step in _steps_in(source)}
        self._steps[name] = set(steps)
        for step, source in steps.values():
            with source.blamed():
                if step.model not in self._models:
                    raise LoadError(f"{step} is not in the model repository")
                if name in self.reachable_from(step.model):
                    raise LoadError(f"{step} leads back to this ensemble")
        if steps:
            await asyncio.wait([self._load_once(step, attempt) for step in steps])

    async def _reuse_or_load(
        self, model: Model, offer: Offer, source: ModelSource, override: Override | None
    ) -> ServedVersion:
        stamp = await offer.stamp(source.version)
        origin = stamp, source.config.SerializeToString(deterministic=True), override and override.scratch
        current = model.versions.get(source.version)
        if current and self._origins[current] == origin and not (current.trouble or is_ensemble(source.config)):
            return current
        for path in ignored_fields(source.config):
            log.warning("%s: %s has no effect in this release", source.config_path, path)
        began, store = time.monotonic(), self._facilities.cache
        # Also for a model that is not cached, since an ensemble around it may be.
        files = (
            await asyncio.to_thread(digest_of, source.folder, files_of(source.folder, source.version)) if store else b""
        )
        version = await self._load_version(source, model.statistics.setdefault(source.version, self._new_statistics()))
        version.load_s, version.digest, self._origins[version] = time.monotonic() - began, files + origin[1], origin
        if version.config.response_cache.enable and store is None:
            log.warning("%s: response_cache has no effect without --cache-config", source.config_path)
        elif version.config.response_cache.enable and store is not None:
            version.cache = ResponseCache(store, self._facilities.bus)
        return version

    async def _load_version(self, source: ModelSource, statistics: Statistics) -> ServedVersion:
        bus, labels = self._facilities.bus, labels_of(source, source.config)
        with source.blamed():
            refuse_unsupported(source.config)
            check_instances(source.config)
            if is_ensemble(source.config):
                check_config(config := copy.deepcopy(source.config))
                return EnsembleScheduler(source.version, config, labels, statistics, bus, self._find_part)
            if not (self._facilities.completes_configs or source.config.output):
                raise LoadError("it lists no output, and --disable-auto-complete-config leaves it so; list the tensors")
        instances = InstanceGroup(source, self._facilities)
        async with self._slots:
            await instances.start()
        try:
            if instances.config.HasField("sequence_batching"):
                return SequenceScheduler(source.version, instances, labels, statistics, bus, source.folder)
            return DynamicScheduler(source.version, instances, labels, statistics, bus)
        except BaseException:
            await instances.stop()
            raise

    def _find_part(self, step: Step) -> ServedVersion:
        model = self._models.get(step.model)
        if model is None or not model.serving:
            raise LoadError(
                f"{step} did not load: {model.problem}" if model and model.problem else f"{step} is unloaded"
            )
        if (part := model.find_version(step.version)) is None:
            raise LoadError(f"{step} asks for version {step.version}; that model serves {sorted(model.versions)}")
        if isinstance(part, EnsembleScheduler) and part.broken:
            raise LoadError(f"{step} cannot run: {part.broken}")
        return part

    def _rewire(self) -> None:
        """Ensembles follow their steps, the innermost first."""
        names = [name for name, steps in self._steps.items() if steps]
        for name in sorted(names, key=lambda name: len(self.reachable_from(name))):
            for ensemble in self._models[name].ensembles:
                ensemble.rewire()
        self._facilities.on_state_change()

    def reachable_from(self, name: str) -> set[str]:
        reached, frontier = set[str](), {name}
        while frontier:
            reached |= frontier
            frontier = {step for each in frontier for step in self._steps.get(each, ())} - reached
        return reached


def _steps_in(source: ModelSource) -> list[Step]:
    with source.blamed():
        return steps_of(source.config)

"""Loads, reloads and unloads models. An ensemble's steps load before it, and what has not changed is kept."""

import asyncio
import logging
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from inferbus.config.rules import is_ensemble
from inferbus.protocol.protos import Message
from inferbus.registry.rollouts import Rollout
from inferbus.system import tasks
from inferbus.system.errors import InferError, LoadError, quoted
from inferbus_workers.backends.catalog import UnknownBackendError
from inferbus_workers.devices.memory import DoesNotFit
from inferbus_workers.executor.worker_context import WorkerContext
from inferbus_workers.fleet.lazy_version import LazyVersion
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.placement import NoRoomError, UnfitError
from inferbus_workers.fleet.view import FleetView
from inferbus_workers.loading.building import LoadOptions, VersionBuilder
from inferbus_workers.loading.desired_state import DesiredState, Override
from inferbus_workers.loading.steps import EnsembleSteps
from inferbus_workers.repository.ensemble_graph import Step, steps_of
from inferbus_workers.repository.folders import ModelSource, layout_of, read_model
from inferbus_workers.repository.versions import WithheldError, pick_for
from inferbus_workers.scheduling.version import ServedVersion
from inferbus_workers.sources.base import Files, ModelArtifact
from inferbus_workers.sources.folder import FolderArtifact
from inferbus_workers.sources.snapshots import Snapshot, Snapshots, runs_in_place

log = logging.getLogger(__name__)

RETRY_S = 30  # how often a model that was declined for lack of memory, or withheld, is tried again


class _Origin(NamedTuple):
    stamp: int
    configs: list[bytes]
    scratch: object  # which this keeps on the disk
    artifact: ModelArtifact
    override: Override | None


@dataclass
class _Attempt:
    """Loads that were asked for together. Each model is tried once, however many ensembles need it."""

    loads: dict[str, "asyncio.Task[str]"] = field(default_factory=dict)
    overrides: Mapping[str, Override | None] = field(default_factory=dict)
    rereads: bool = True  # a folder's versions that are loaded already
    last_built: dict[str, int] = field(default_factory=dict)  # the version that each model's last try got to


class Loader:
    def __init__(
        self,
        models: Mapping[str, Model],
        context: WorkerContext,
        options: LoadOptions,
        builder: VersionBuilder,
        snapshots: Snapshots,
        view: FleetView,
        desired: DesiredState,
        why_unfit: Callable[[Message], str] | None,
    ) -> None:
        """With `why_unfit`, models that this host cannot run are left to other workers. Without, they fail."""
        self._models = models
        self._context = context
        self._options = options
        self._builder = builder
        self._snapshots = snapshots
        self._readers: dict[Snapshot, tuple[Model, ServedVersion]] = {}
        self._view = view
        self._desired = desired
        self._why_unfit = why_unfit
        self.steps = EnsembleSteps(models, view, why_unfit is not None, context.on_state_change)
        self._overrides: dict[str, Override | None] = {}
        self._origins = weakref.WeakKeyDictionary[ServedVersion, _Origin]()
        self._unloads = tasks.Pending()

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

    async def reload(self, model: Model) -> None:
        """Choose its versions again, unless it has been unloaded meanwhile. Nobody has asked for changed files."""
        if model.wanted:
            await self._load_model(model, _Attempt(rereads=False), only_if_wanted=True)

    async def hand_over(self, model: Model) -> None:
        """Stop serving a model that no longer fits this host, now that others serve it."""
        async with model.lock:
            if model.declined and model.serving:
                model.begin_unloading()
                self.steps.rewire()
                await model.unload(empties_queue=False)
        self._context.on_state_change()

    async def unload(self, name: str, with_steps: bool = False) -> None:
        """Returns once the model takes no more requests. It finishes those that it has in the background."""
        model = self._models[name]
        await model.lock.acquire()
        steps = self.steps.forget(name)
        self._overrides.pop(name, None)
        model.withdraw()
        self.steps.rewire()
        self._unloads.spawn(self._finish_unloading(model, steps if with_steps else ()))

    async def cancel(self) -> None:
        await tasks.cancel(*self._unloads)

    async def release_snapshots(self) -> None:
        """Remove the copies of versions that have gone."""
        readers = self._readers.items()
        gone = [
            each for each, (model, version) in readers if not (model.lock.locked() or version in model.all_versions)
        ]
        await self._snapshots.release(gone)
        for snapshot in gone:
            del self._readers[snapshot]
        await self._snapshots.trim(self._is_idle)

    async def _finish_unloading(self, model: Model, steps: Collection[str]) -> None:
        try:
            await model.unload()
        finally:
            model.lock.release()
        log.info("unloaded model %s", quoted(model.name))
        self._context.on_state_change()
        needed = {step for others in self.steps.names.values() for step in others}
        for step in (self._models.keys() & steps) - needed:
            await self.unload(step, with_steps=True)

    def _load_once(self, name: str, attempt: _Attempt) -> "asyncio.Task[str]":
        if name not in attempt.loads:
            attempt.loads[name] = asyncio.create_task(self._load_model(self._models[name], attempt))
        return attempt.loads[name]

    async def _load_model(self, model: Model, attempt: _Attempt, only_if_wanted: bool = False) -> str:
        async with model.lock:
            if only_if_wanted and not model.wanted:
                return ""
            try:
                override = await self._override_for(model.name, attempt)
            except (LoadError, InferError, OSError) as error:  # the repository's model is what the order replaced
                problem = self._note_failure(model, WithheldError(str(error)), self._view.rollout(model.name))
                model.give_up(problem)
                return problem
            steps_before = self.steps.names.get(model.name)
            for _ in range(1 + self._options.retries):
                if not (problem := await self._try_loading(model, override, attempt)):
                    break
            if problem and (rollout := model.rollout) and _is_candidates_fault(model, rollout.on_trial, attempt):
                reason = f"version {rollout.candidate} did not load: {problem}"
                self._view.roll_back(model.name, rollout, model.newest, reason)
                problem = await self._try_loading(model, override, attempt)
            if problem:
                self.steps.note(model.name, steps_before or ())
                model.give_up(problem)
            else:
                self._overrides[model.name] = override
            self.steps.rewire()
            return problem

    async def _override_for(self, name: str, attempt: _Attempt) -> Override | None:
        for known in (attempt.overrides, self._overrides):
            if name in known:
                return known[name]
        return await self._desired.standing_override(name)

    async def _try_loading(self, model: Model, override: Override | None, attempt: _Attempt) -> str:
        artifact, rollout, before = model.artifact, self._view.rollout(model.name), set(model.versions.values())
        if override and override.scratch:
            artifact = FolderArtifact(model.name, Path(override.scratch.name, model.name))
        versions: list[ServedVersion] = []
        attempt.last_built.pop(model.name, None)
        try:
            if artifact is None:
                raise LoadError("it is not in the model repository")
            folder = (outline := await artifact.outline()).folder
            model.note_versions_on_disk(layout_of(folder).versions)
            rollout = self._view.rollout(model.name)
            pick = partial(pick_for, rollout)
            sources = read_model(model.name, folder, override and override.config, self._options.config_name, pick)
            self._check_fit(sources)
            model.begin_loading([source.version for source in sources])
            self._context.on_state_change()
            await self._load_steps(model, sources, attempt)
            for source in sources:
                attempt.last_built[model.name] = source.version
                kept = self._not_asked_for(model.versions.get(source.version), artifact, override, attempt)
                versions.append(kept or await self._reuse_or_build(model, artifact, source, override))
            del outline  # it has kept the folder until now
            if self._was_overtaken(model, rollout):
                await asyncio.gather(*(version.stop() for version in versions))
                return await self._try_loading(model, override, attempt)
            await model.serve(versions, rollout)
        except BaseException as error:
            await asyncio.gather(*(version.stop() for version in versions if version not in before))
            if not isinstance(error, Exception):
                raise
            return self._note_failure(model, error, rollout)
        if set(versions) != before:
            log.info("loaded model %s, version %s", quoted(model.name), ", ".join(str(v.number) for v in versions))
        return ""

    def _was_overtaken(self, model: Model, picked_for: Rollout | None) -> bool:
        """By a rollback during its first load. With no version to go on serving, it would serve the wrong one."""
        now = self._view.rollout(model.name)
        return not model.serving and now is not None and now != picked_for and now.stable not in model.expected_versions

    def _check_fit(self, sources: list[ModelSource]) -> None:
        for source in sources:
            with source.blamed():
                reason = self._why_unfit(source.config) if self._why_unfit else ""
            if reason:
                raise UnfitError(reason)

    def _note_failure(self, model: Model, error: Exception, rollout: Rollout | None) -> str:
        causes = (error, error.__context__)  # an error that names its file stands in for the first
        unsuited = any(isinstance(each, UnfitError | UnknownBackendError) for each in causes)
        full = any(isinstance(each, NoRoomError | DoesNotFit) for each in causes)
        withheld = not model.serving and any(isinstance(each, WithheldError) for each in causes)
        # A reload that lacks only room has failed. One that asks for another kind of host moves the model there.
        if withheld or (self._why_unfit and (unsuited or (full and not model.serving))):
            if model.declined != str(error):
                outcome = "not serving model %s: %s" if withheld else "leaving model %s to other workers: %s"
                log.warning(outcome, quoted(model.name), error)
            model.decline(str(error), rollout, RETRY_S if full or withheld else math.inf)
            return ""
        expected = isinstance(error, LoadError)
        problem = str(error) if expected else f"{model.artifact and model.artifact.where}: {error!r}"
        problem = self._snapshots.with_original_paths(problem)
        log.error("cannot load model %s: %s", quoted(model.name), problem, exc_info=not expected)
        model.note_failed_load(rollout)
        return problem

    async def _load_steps(self, model: Model, sources: list[ModelSource], attempt: _Attempt) -> None:
        steps = {step.model: (step, source) for source in sources for step in _steps_in(source)}
        self.steps.note(model.name, steps)
        for step, source in steps.values():
            with source.blamed():
                if step.model not in self._models and not self._why_unfit:
                    raise LoadError(f"{step} is not in the model repository")
                if model.name in self.steps.reachable_from(step.model):
                    raise LoadError(f"{step} leads back to this ensemble")
        if own := {name for name in steps.keys() & self._models.keys() if not self._was_unloaded(name)}:
            await asyncio.wait([self._load_once(step, attempt) for step in own])
        elsewhere = [step for name, (step, _) in steps.items() if name not in own or self._models[name].declined]
        model.note_missing_steps(missing := [step.model for step in elsewhere if not self.steps.remote.find(step)])
        if missing:
            kind = UnfitError if self._why_unfit else WithheldError
            raise kind(f"no worker serves its step {quoted(missing[0])} yet")

    def _was_unloaded(self, step: str) -> bool:
        """On request, and no ensemble around it has been asked for since."""
        if (unload := self._desired.standing_order(step)) is None or unload.load or self._models[step].wanted:
            return False
        around = (name for name in self.steps.names if step in self.steps.reachable_from(name))
        later = (order for order in map(self._desired.standing_order, around) if order and order.load)
        return not any(order.placed_ns > unload.placed_ns for order in later)

    def _not_asked_for(
        self, current: ServedVersion | None, artifact: ModelArtifact, override: Override | None, attempt: _Attempt
    ) -> ServedVersion | None:
        """The loaded version, if nobody has asked for its files as they are now."""
        if current is None or current.trouble or is_ensemble(current.config):
            return None
        origin = self._origins[current]
        if artifact.asked_stamp:
            return (
                current if (origin.artifact.asked_stamp, origin.override) == (artifact.asked_stamp, override) else None
            )
        return current if artifact == origin.artifact and not attempt.rereads else None

    async def _reuse_or_build(
        self, model: Model, artifact: ModelArtifact, source: ModelSource, override: Override | None
    ) -> ServedVersion:
        stamp = await artifact.stamp(source.version)
        configs = [each.SerializeToString(deterministic=True) for each in (source.config, *source.written_groups)]
        origin = _Origin(stamp, configs, override and override.scratch, artifact, override)
        current = model.versions.get(source.version)
        if current and self._origins[current][:3] == origin[:3] and not (current.trouble or is_ensemble(source.config)):
            snapshot = next((each for each, reader in self._readers.items() if reader[1] is current), None)
            if not (snapshot and await snapshot.was_written_to()):
                self._origins[current] = origin
                return current
        with source.blamed():
            may_change = isinstance(artifact, FolderArtifact) and not (override and override.scratch)
            is_copied = may_change and not (is_ensemble(source.config) or runs_in_place(source.config))
        version = await (
            self._build_from_copy(model, source, stamp) if is_copied else self._build(model, artifact, source)
        )
        self._origins[version] = origin
        return version

    async def _build(self, model: Model, files: Files, source: ModelSource) -> ServedVersion:
        return await self._builder.build(
            model, files, source, self.steps.find_step_model, partial(self._note_waking, model)
        )

    async def _build_from_copy(self, model: Model, source: ModelSource, stamp: int) -> ServedVersion:
        snapshot = await self._snapshots.take(source, stamp)
        try:
            version = await self._build(model, snapshot, source)
            self._readers[snapshot] = model, version
            if isinstance(version, LazyVersion):
                await self._snapshots.copy_ahead(snapshot, self._is_idle)
            await snapshot.note_loaded()
        except BaseException:
            self._readers.pop(snapshot, None)
            await self._snapshots.release([snapshot])
            raise
        return version

    def _is_idle(self, snapshot: Snapshot) -> bool:
        version = self._readers[snapshot][1] if snapshot in self._readers else None
        return isinstance(version, LazyVersion) and not (version.waking or version.loaded)

    def _note_waking(self, model: Model) -> None:
        model.resize()
        self.steps.rewire()


def _is_candidates_fault(model: Model, candidate: int | None, attempt: _Attempt) -> bool:
    """A worker that joins, and cannot run the stable version either, says nothing of the candidate."""
    return candidate is not None and (model.serving or attempt.last_built.get(model.name) == candidate)


def _steps_in(source: ModelSource) -> list[Step]:
    with source.blamed():
        return steps_of(source.config)

"""Loads and unloads the models that come from the fleet as they change, whatever the model-control mode."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from inferbus.system import tasks
from inferbus.system.errors import InferError, LoadError
from inferbus_workers.fleet.model import Model
from inferbus_workers.loading.desired_state import DesiredState, Override
from inferbus_workers.loading.loader import Loader
from inferbus_workers.sources.base import ModelArtifact

if TYPE_CHECKING:
    from inferbus_workers.sources.fleet import FleetSource

log = logging.getLogger(__name__)

FIRST_RETRY_S, LAST_RETRY_S = 2, 60


class FleetReconciler:
    """A push on trial is loaded whatever the flags and orders say."""

    def __init__(
        self, models: Mapping[str, Model], desired: DesiredState, loader: Loader, fleet: "FleetSource"
    ) -> None:
        self._models, self._desired, self._loader, self._fleet = models, desired, loader, fleet
        self._seen: dict[str, tuple[ModelArtifact, str]] = {}  # each with the revision of its trial, if it is on one
        self._state = ""
        self._problems: dict[str, str] = {}  # of the models on trial
        self._rounds: dict[asyncio.Task[None], Mapping[str, ModelArtifact | None]] = {}
        self._retrying: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._fleet.on_change.append(self._notice)
        self._retrying = tasks.spawn(self._keep_retrying())
        self._notice()

    async def caught_up(self) -> None:
        await self._fleet.wait_for_owners()
        while self._rounds:
            await asyncio.wait(list(self._rounds))

    def is_busy_with(self, name: str) -> bool:
        return any(name in names for names in self._rounds.values())

    async def stop(self) -> None:
        if self._retrying is not None:
            self._fleet.on_change.remove(self._notice)
            await tasks.cancel(self._retrying, *self._rounds)

    def _notice(self) -> None:
        trial, artifacts = self._fleet.pushed.trial, self._fleet.artifacts
        now = {name: (artifact, trial.revision if name in trial.models else "") for name, artifact in artifacts.items()}
        changed = {name: artifacts.get(name) for name in {*now, *self._seen} if now.get(name) != self._seen.get(name)}
        withdrawn = {name for name, (old, tried) in self._seen.items() if tried and artifacts.get(name) is not old}
        for running, names in self._rounds.items():
            if names and withdrawn.issuperset(names):  # it may be stuck, and the next push would wait for it
                running.cancel()
        if changed or self._state != self._fleet.pushed.state:
            self._seen, self._state = now, self._fleet.pushed.state
            self._begin(changed)

    def _begin(self, changed: Mapping[str, ModelArtifact | None]) -> None:
        concerned = {*changed, *self._fleet.pushed.trial.models}
        earlier = [running for running, names in self._rounds.items() if not concerned.isdisjoint(names)]
        self._rounds[running := tasks.spawn(self._follow(changed, earlier, self._state))] = changed
        running.add_done_callback(self._rounds.pop)

    async def _follow(self, names: Collection[str], earlier: list["asyncio.Task[None]"], state: str) -> None:
        if earlier:
            await asyncio.wait(earlier)
        on_trial = self._fleet.pushed.trial.models.keys() & names
        whole = self._whole_ensembles() if on_trial else set()
        problems = await self._apply([name for name in names if name in self._models], on_trial)
        for name in whole - self._whole_ensembles() - on_trial:
            broken = next((each.broken for each in self._models[name].ensembles if each.broken), "")
            problems |= {name: f"the pushed models do not fit it: {broken}"} if broken else {}
        if on_trial:
            self._problems = {name: text for name, text in problems.items() if name in on_trial or name in whole}
        if state == self._state:
            self._fleet.report_pushes(state, self._problems if self._fleet.pushed.trial.models else {})

    async def _apply(self, names: list[str], on_trial: Collection[str]) -> dict[str, str]:
        steps = {step.model for model in self._models.values() for each in model.ensembles for step in each.steps}
        wanted: dict[str, Override | None] = {}
        for name in names:
            if name in on_trial:
                wanted[name] = None
            elif self._desired.wants(name) or (name in steps and self._models[name].artifact):
                try:
                    wanted[name] = await self._desired.standing_override(name)
                except (LoadError, InferError, OSError) as error:
                    log.error("leaving model %r as it is: %s", name, error)
            elif (model := self._models[name]).wanted or model.problem or model.expected_versions:
                await self._loader.unload(name)
        # A model that failed may have lacked only another: a step, or one that it calls as it starts.
        failed = [name for name, model in self._models.items() if model.problem and not model.serving]
        again = [name for name in failed if wanted and self._desired.wants(name)]
        return await self._loader.load([name for name in {*wanted, *again} if name in self._models], wanted)

    def _whole_ensembles(self) -> set[str]:
        ensembles = {name: model.ensembles for name, model in self._models.items() if model.serving}
        return {name for name, versions in ensembles.items() if versions and not any(x.broken for x in versions)}

    async def _keep_retrying(self) -> None:
        delay_s = FIRST_RETRY_S
        while True:
            await asyncio.sleep(delay_s)
            busy = {name for names in self._rounds.values() for name in names}
            stalled = {
                name: artifact for name, (artifact, tried) in self._seen.items() if artifact.stalled and not tried
            }
            failed = {
                name: artifact for name, artifact in stalled.items() if self._models[name].problem and name not in busy
            }
            delay_s = min(2 * delay_s, LAST_RETRY_S) if failed else FIRST_RETRY_S
            if failed:
                self._begin(failed)

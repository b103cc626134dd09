"""Starts, changes and ends rollouts. The workers do the routing and the judging."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypedDict

import pydantic
from pydantic import BaseModel, Field

from inferbus.protocol import counters
from inferbus.registry import orders, rollouts
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelRecord, VersionRecord
from inferbus.registry.rollouts import Rollout, Trial
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus_gateway.core import statistics
from inferbus_gateway.core.descriptions import Json, is_decoupled
from inferbus_gateway.fleet.drift import Disagreement, disagreement

SPREAD_PATIENCE_S = 60  # for workers that get a version from others

_COUNTED = (counters.SUCCESS, counters.SUCCESS_NS, *counters.FAULTS, *counters.SHADOW)


class Command(BaseModel, extra="forbid"):
    action: Literal["start", "set", "promote", "rollback", "hold", "clear"]
    version: int | None = Field(None, ge=0, lt=10**18)
    stable: int | None = Field(None, ge=0, lt=10**18)
    trial: dict[str, Any] = {}


class VersionOnTrial(TypedDict):
    version: int
    answered: int
    failed: int
    mean_ms: float | None
    disagreement: Disagreement | None


class RolloutStatus(TypedDict):
    model: str
    phase: Literal["held", "trying", "promoted", "rolled back"]
    stable: int
    candidate: int | None
    trial: dict[str, Any]
    lapses_above: int | None
    reason: str
    versions: list[VersionOnTrial]


def read_command(fields: Json) -> Command:
    with _checking():
        return Command.model_validate(fields)


class Rollouts:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def apply(self, name: str, command: Command) -> None:
        """Returns once every worker has acted."""
        if command.action == "rollback":  # at once, since `start` may be waiting for a candidate that hangs
            await self._roll_back(name)
            return
        # Not the turn that workers take to roll back, since a command may be waiting for just that.
        async with orders.turn(self._registry, f"command:{rollouts.PREFIX}{name}"):
            current = await self._current(name)
            if command.action == "clear":
                await self._place(name, current, None)
            elif command.action in ("start", "hold"):
                await self._begin(name, command, current)
            elif current is None or current.on_trial is None:
                raise _none_under_way(name, current)
            elif command.action == "set":
                trial = _trial(current.trial.model_dump() | command.trial)
                self._check_trial(name, trial)
                fields = current.model_dump(exclude={"revision"}) | {"trial": trial}
                await self._place(name, current, Rollout.model_validate(fields))
            elif not self._all_hold(name, current.on_trial):
                raise invalid(f"not every worker has version {current.on_trial} of model {quoted(name)} yet; wait")
            else:
                await self._place(name, current, current.ended("promoted", self._model(name).newest))

    async def describe(self, names: list[str]) -> list[RolloutStatus]:
        catalog = self._registry.catalog
        found = {name: rollout for name in names if (rollout := catalog.rollout(name))}
        counts = statistics.by_version(await self._registry.counts()) if found else {}
        return [
            {
                "model": name,
                "phase": rollout.phase,
                "stable": rollout.stable,
                "candidate": rollout.candidate,
                "trial": rollout.trial.model_dump(),
                "lapses_above": rollout.lapses_above,
                "reason": rollout.reason,
                "versions": [
                    _since(number, before, counts[name, number]) for number, before in rollout.counted_before.items()
                ],
            }
            for name, rollout in found.items()
            if not (name in catalog.models and rollout.has_lapsed(catalog.models[name].newest))
        ]

    async def _roll_back(self, name: str) -> None:
        """It needs no worker, since the candidate may be why there is none."""
        current = await self._current(name)
        if current is None or current.phase not in ("trying", "promoted"):
            raise _none_under_way(name, current)
        ended = current.ended(
            "rolled back", self._registry.catalog.models.get(name, ModelRecord()).newest, "on request"
        )
        await self._place(name, current, ended)
        try:
            if self._records(name):
                self._require_default(name, ended.stable)
        except InferError as error:
            if current.phase != "promoted" or self._all_hold(name, ended.stable):
                raise
            await self._place(name, ended, current)  # or after a restart no version could answer
            raise invalid(f"nothing was rolled back, as {error}") from None

    async def _begin(self, name: str, command: Command, current: Rollout | None) -> None:
        model = self._model(name)
        if current and current.on_trial is not None:
            raise invalid(f"version {current.on_trial} of model {quoted(name)} is on trial; promote or roll it back")
        rejected = current.rejected if current else ()
        if command.action == "hold":
            stable = model.default if command.version is None else command.version
            rollout = Rollout(phase="held", stable=stable, rejected_before=rejected)
        else:
            rollout = (await self._new_trial(name, command, model)).model_copy(update={"rejected_before": rejected})
        if model.parked and (rollout.on_trial is not None or rollout.stable != model.default):
            raise InferError(Code.UNAVAILABLE, f"no worker has model {quoted(name)} just now; start one, then retry")
        await self._place(name, current, rollout)
        try:
            await self._require_in_force(name, rollout)
        except InferError:
            if self._registry.catalog.rollout(name) == rollout:
                # Without a rollout, the workers would now serve whatever they have just found in the repository.
                newest = self._registry.catalog.models.get(name, model).newest
                lasting = current if current and current.lapses_above is None else None
                held = Rollout(phase="held", stable=model.default, lapses_above=newest, rejected_before=rejected)
                await self._place(name, rollout, lasting or held)
            raise

    async def _new_trial(self, name: str, command: Command, model: ModelRecord) -> Rollout:
        stable, candidate = model.default if command.stable is None else command.stable, command.version
        if candidate is None:
            raise invalid("start needs the version to try")
        if candidate == stable:
            raise invalid(f"version {stable} of model {quoted(name)} already answers; name an earlier one as stable")
        self._check_trial(name, trial := _trial(command.trial))
        counts = statistics.by_version(await self._registry.counts())
        before = {number: {key: counts[name, number][key] for key in _COUNTED} for number in (stable, candidate)}
        return Rollout(phase="trying", stable=stable, candidate=candidate, trial=trial, counted_before=before)

    def _check_trial(self, name: str, trial: Trial) -> None:
        if trial.shadow and not all(map(_can_run_twice, self._model(name).versions.values())):
            raise invalid(f"model {quoted(name)} streams, keeps state or runs at most once, so it cannot be shadowed")

    async def _require_in_force(self, name: str, rollout: Rollout) -> None:
        def is_current() -> bool:
            return self._registry.catalog.rollout(name) == rollout

        if (candidate := rollout.on_trial) is not None:
            if any(candidate in record.versions for record in self._records(name)):
                await tasks.poll_until(lambda: self._all_hold(name, candidate) or not is_current(), SPREAD_PATIENCE_S)
            if not is_current():
                ended = self._registry.catalog.rollout(name)
                raise invalid(f"model {quoted(name)} was rolled back: {ended.reason if ended else 'by someone else'}")
            if not self._all_hold(name, candidate):
                raise invalid(f"version {candidate} of model {quoted(name)} is not in every worker's repository")
        self._require_default(name, rollout.stable)

    def _require_default(self, name: str, number: int) -> None:
        if (model := self._model(name)).default != number:
            reason = model.versions[model.default].reason or "not every worker has it"
            raise invalid(f"model {quoted(name)} cannot change to version {number}: {reason}")

    async def _current(self, name: str) -> Rollout | None:
        await self._registry.refresh()
        return self._registry.catalog.rollout(name)

    async def _place(self, name: str, replaced: Rollout | None, rollout: Rollout | None) -> None:
        def have_acted() -> bool:
            stored = self._registry.catalog.rollout(name)  # which is another, if the workers have rolled back
            return all(record.rollout == (stored.revision if stored else "") for record in self._records(name))

        async with orders.turn(self._registry, key := rollouts.PREFIX + name):
            if (stored := await self._current(name)) != replaced:  # or it would undo a worker's rollback
                why = stored.reason if stored and stored.reason else "see `inferbus rollout list`"
                raise invalid(f"nothing was done, as the rollout of model {quoted(name)} has just changed: {why}")
            await self._registry.put_order(key, rollout.model_dump_json() if rollout else None)
        await orders.wait_for_workers(self._registry, name, have_acted)
        if self._records(name):
            await orders.settled(self._registry, name)

    def _model(self, name: str) -> ModelRecord:
        return self._registry.catalog.serving(name)

    def _records(self, name: str) -> list[ModelRecord]:
        records = (worker.models.get(name) for worker in self._registry.catalog.workers)
        return [record for record in records if record and record.staying]

    def _all_hold(self, name: str, number: int) -> bool:
        return all(number in record.versions for record in self._records(name))


def _none_under_way(name: str, last: Rollout | None) -> InferError:
    state = f"its last one was {last.phase}: {last.reason}" if last and last.reason else ""
    fix = state or "begin one with start, or choose a version with hold"
    return invalid(f"model {quoted(name)} has no rollout under way; {fix}")


def _trial(fields: Json) -> Trial:
    if unknown := sorted(fields.keys() - Trial.model_fields.keys()):
        raise invalid(f"a trial has no {quoted(unknown[0])}; it has {', '.join(Trial.model_fields)}")
    with _checking():
        return Trial.model_validate(fields)


@contextlib.contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise invalid(f"{quoted('.'.join(map(str, problem['loc'])))} does not fit: {problem['msg']}") from None


def _can_run_twice(version: VersionRecord) -> bool:
    return not (is_decoupled(version.config) or version.keeps_state or version.runs_once)


def _since(version: int, before: Mapping[str, int], now: Mapping[str, int]) -> VersionOnTrial:
    gained = {key: max(0, now[key] - before.get(key, 0)) for key in _COUNTED}
    answered = gained[counters.SUCCESS]
    return {
        "version": version,
        "answered": answered,
        "failed": sum(gained[key] for key in counters.FAULTS),
        "mean_ms": round(gained[counters.SUCCESS_NS] / answered / 1e6, 1) if answered else None,
        "disagreement": disagreement(gained),
    }

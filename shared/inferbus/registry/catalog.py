"""The workers' records, merged into what the fleet as a whole can serve."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import pydantic

from inferbus.bus.base import no_worker
from inferbus.registry import rollouts
from inferbus.registry.records import ModelRecord, Parked, State, VersionRecord, WorkerRecord
from inferbus.registry.rollouts import Rollout
from inferbus.system.errors import Code, InferError, UnknownModelError, quoted

PARKED_PREFIX = "parked:"

_NOT_EVERYWHERE = "not every worker has this version"
_BEST_FIRST = (State.READY, State.LOADING, State.UNLOADING, State.UNAVAILABLE)
_DEPARTED = "the workers that served it have gone"


class Catalog:
    def __init__(
        self,
        live: Sequence[WorkerRecord] = (),
        departed: Sequence[WorkerRecord] = (),
        orders: Mapping[str, str] | None = None,
    ) -> None:
        self.orders = orders or {}
        self.workers = live
        self.models: dict[str, ModelRecord] = {}
        names = {name for worker in live for name in worker.models}
        for name in sorted(names):
            self.models[name] = _merged([worker.models[name] for worker in live if name in worker.models])
        self.parked = {
            key.removeprefix(PARKED_PREFIX): parked
            for key, text in self.orders.items()
            if key.startswith(PARKED_PREFIX) and (parked := _read_parked(text))
        }
        for name, parked in self.parked.items():
            model = self.models.get(name)
            if model is None or (not (model.pulling or model.reason) and any(x.may_yet_serve(name) for x in live)):
                self.models[name] = parked.model
        # Models that only departed workers had: a request for one gets "try again" rather than "unknown".
        self.orphans = {
            name: _DEPARTED
            for worker in departed
            for name, model in worker.models.items()
            if model.wanted and name not in self.models
        }

    @property
    def started_workers(self) -> int:
        return sum(worker.started for worker in self.workers)

    def all_ready(self) -> bool:
        return all(ready_versions(model) for model in self.models.values() if model.wanted)

    def rollout(self, name: str) -> Rollout | None:
        text = self.orders.get(rollouts.PREFIX + name)
        return rollouts.read_rollout(text) if text else None

    def serving(self, name: str) -> ModelRecord:
        """Give a model that takes requests, or raise the error that its caller should see."""
        model = self.models.get(name)
        if model is not None and model.pulling:
            return model
        if model is None and (name in self.orphans or not self.workers):
            raise no_worker(name)
        if model is None:
            served = [other for other, record in self.models.items() if ready_versions(record)]
            raise UnknownModelError(name, served)
        if model.declined:
            raise InferError(Code.UNAVAILABLE, f"no worker can serve model {quoted(name)}: {model.declined}")
        if model.reason:
            raise InferError(Code.NOT_FOUND, f"model {quoted(name)} did not load: {model.reason}")
        if not model.wanted:
            raise InferError(Code.NOT_FOUND, f"model {quoted(name)} is not loaded; load it, or name it in --load-model")
        raise InferError(Code.UNAVAILABLE, f"model {quoted(name)} is loading or unloading; retry shortly")


def ready_versions(model: ModelRecord) -> list[int]:
    return [number for number, version in model.versions.items() if version.state is State.READY]


def _merged(records: Sequence[ModelRecord]) -> ModelRecord:
    if len(records) == 1:
        return records[0]
    numbers = sorted({number for record in records for number in record.versions})
    versions = {n: _best(record.versions[n] for record in records if n in record.versions) for n in numbers}
    pulling = [record for record in records if record.pulling]
    default = min((record.default for record in pulling), default=0)
    staying = [record for record in records if record.staying]
    if staying and (everywhere := [n for n in numbers if all(n in record.versions for record in staying)]):
        for number in versions.keys() - everywhere:  # a request for it might meet a worker that lacks it
            if versions[number].state is State.READY:
                state = State.LOADING if number > max(everywhere) else State.UNLOADING
                versions[number] = versions[number].model_copy(update={"state": state, "reason": _NOT_EVERYWHERE})
        default = default if default in everywhere else max(everywhere)
    return ModelRecord(
        wanted=any(record.wanted for record in records),
        pulling=bool(pulling),
        reason="" if pulling else next((record.reason for record in records if record.reason), ""),
        versions=versions,
        default=default,
        newest=max(record.newest for record in records),
        declined=records[0].declined if all(record.declined for record in records) else "",
        settling=any(record.settling for record in records),
    )


@lru_cache(4096)
def _read_parked(text: str) -> Parked | None:
    with contextlib.suppress(pydantic.ValidationError):
        return Parked.model_validate_json(text)
    return None


def _best(versions: Iterable[VersionRecord]) -> VersionRecord:
    return min(versions, key=lambda version: (_BEST_FIRST.index(version.state), version.asleep))

"""The workers' records, merged into what the fleet as a whole can serve."""

from collections.abc import Iterable, Mapping, Sequence

from inferbus.bus.base import no_worker
from inferbus.errors import Code, InferError, UnknownModelError, quoted
from inferbus.registry.records import ModelRecord, State, VersionRecord, WorkerRecord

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
        # Models that only departed workers had: a request for one gets "try again" rather than "unknown".
        self.orphans = {
            name: _DEPARTED
            for worker in departed
            for name, model in worker.models.items()
            if model.wanted and name not in names
        }

    @property
    def started_workers(self) -> int:
        return sum(worker.started for worker in self.workers)

    def all_ready(self) -> bool:
        return all(ready_versions(model) for model in self.models.values() if model.wanted)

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
        if model.reason:
            raise InferError(Code.NOT_FOUND, f"model {quoted(name)} did not load: {model.reason}")
        if not model.wanted:
            raise InferError(Code.NOT_FOUND, f"model {quoted(name)} is not loaded; load it, or name it in --load-model")
        raise InferError(Code.UNAVAILABLE, f"model {quoted(name)} is loading or unloading; retry shortly")


def ready_versions(model: ModelRecord) -> list[int]:
    return [number for number, version in model.versions.items() if version.state is State.READY]


def _merged(records: Sequence[ModelRecord]) -> ModelRecord:
    numbers = sorted({number for record in records for number in record.versions})
    pulling = any(record.pulling for record in records)
    return ModelRecord(
        wanted=any(record.wanted for record in records),
        pulling=pulling,
        reason="" if pulling else next((record.reason for record in records if record.reason), ""),
        versions={n: _best(record.versions[n] for record in records if n in record.versions) for n in numbers},
    )


def _best(versions: Iterable[VersionRecord]) -> VersionRecord:
    return min(versions, key=lambda version: _BEST_FIRST.index(version.state))

"""Ensemble steps that other workers serve."""

from inferbus.config.as_json import config_from_json
from inferbus.registry.records import VersionRecord
from inferbus_workers.fleet.view import FleetView
from inferbus_workers.repository.ensemble_graph import Step
from inferbus_workers.repository.signature import Signature

_Key = tuple[str, int | None]


class RemoteStepModel:
    trouble = ""  # its own workers report that
    max_group_rows = 0

    def __init__(self, record: VersionRecord, identity: bytes) -> None:
        self.config = config_from_json(record.config)
        self.signature = Signature(self.config)
        self.decoupled: bool = self.config.model_transaction_policy.decoupled
        self.labels, self.runs_once, self.keeps_state = record.labels, record.runs_once, record.keeps_state
        self.identity = identity


class RemoteSteps:
    def __init__(self, view: FleetView) -> None:
        self._view = view
        self._parts: dict[_Key, RemoteStepModel | None] = {}

    def find(self, step: Step) -> RemoteStepModel | None:
        key = step.model, step.version
        self._parts[key] = self._look_up(key)
        return self._parts[key]

    def refresh(self) -> bool:
        """Whether any has changed."""
        before, self._parts = self._parts, {key: self._look_up(key) for key in self._parts}
        return before != self._parts

    def _look_up(self, key: _Key) -> RemoteStepModel | None:
        (name, number), known = key, self._parts.get(key)
        model = self._view.registry.catalog.models.get(name)
        if model is None or not model.pulling:
            # While its workers are only away, the bus has the better error for each request.
            unloaded = model is not None and not (model.wanted or model.declined)
            return None if unloaded else known
        record = model.versions.get(model.default if number is None else number)
        if record is None or not record.config:
            return None
        rollout = self._view.rollout(name)
        identity = f"{name} {record.token} {rollout and rollout.revision}".encode()
        return known if known and known.identity == identity else RemoteStepModel(record, identity)

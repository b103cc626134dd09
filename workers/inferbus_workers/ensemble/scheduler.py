"""One version of an ensemble, wired to whichever versions its steps' models serve just now."""

import hashlib
from collections.abc import Callable
from functools import lru_cache

from inferbus.bus.base import MAX_QUEUED, Bus, Delivery
from inferbus.caller import Caller
from inferbus.protocol.protos import Message
from inferbus.system.errors import Code, InferError, LoadError, quoted
from inferbus_workers.ensemble import convoy
from inferbus_workers.ensemble.branch import EnsembleBranch
from inferbus_workers.ensemble.grouping import Depot
from inferbus_workers.ensemble.part import StepModel
from inferbus_workers.ensemble.request import EnsembleRequest, Wiring
from inferbus_workers.repository.ensemble_graph import Graph, Step, steps_of
from inferbus_workers.repository.signature import Accepted
from inferbus_workers.scheduling.version import ServedVersion
from inferbus_workers.telemetry.statistics import Statistics

FindPart = Callable[[Step], StepModel]  # raises LoadError


class EnsembleScheduler(ServedVersion):
    def __init__(
        self,
        number: int,
        config: Message,
        labels: dict[str, list[str]],
        statistics: Statistics,
        bus: Bus,
        find: FindPart,
    ) -> None:
        super().__init__(number, config, labels, statistics)
        self.steps = steps_of(config)
        self.broken = ""  # why, since a step was unloaded or changed
        self._own_labels = labels
        self._always_decoupled, self._always_once = self.decoupled, self.runs_once
        self._caller = Caller(bus, fetch_outputs=False)
        self._find = find
        self._wiring = self._wire()
        self._depot = Depot(self._rows_that_steps_take, lambda *departure: convoy.depart(self._wiring, *departure))

    @property
    def window(self) -> int:
        return MAX_QUEUED // 8  # a run only waits, and its steps' queues do the sharing

    @property
    def trouble(self) -> str:
        return next((f"{step}: {part.trouble}" for step, part in self._wiring.parts.items() if part.trouble), "")

    @property
    def identity(self) -> bytes:
        return hashlib.sha256(b"".join([super().identity, *(p.identity for p in self._wiring.parts.values())])).digest()

    def rewire(self) -> None:
        try:
            self._wiring, self.broken = self._wire(), ""
        except LoadError as error:
            self.broken = str(error)

    def schedule(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        if self.broken:
            problem = f"ensemble {quoted(self.config.name)} cannot run: {self.broken}"
            self.fail(delivery, InferError(Code.NOT_FOUND, problem), arrived_ns)
        elif not self._depot.takes(delivery, accepted, arrived_ns):
            EnsembleBranch(EnsembleRequest(self._wiring, delivery, accepted, arrived_ns)).begin()

    async def stop(self, error: InferError | None = None) -> None:
        """An ensemble holds nothing of its own."""

    def _rows_that_steps_take(self) -> int:
        if self.sees_each_request or any(step.condition for step in self.steps):
            return 0
        return min(part.bundle_rows for part in self._wiring.parts.values())

    def _wire(self) -> Wiring:
        parts = {step: self._find(step) for step in self.steps}
        graph = Graph(self.config, {step: part.config for step, part in parts.items()})
        plan = lru_cache(256)(graph.plan)
        outputs = tuple(output.name for output in self.config.output)
        self.decoupled = self._always_decoupled or any(part.decoupled for part in parts.values())
        if self.decoupled or self.config.HasField("model_transaction_policy"):
            self.config.model_transaction_policy.decoupled = self.decoupled
        self.runs_once = self._always_once or any(part.runs_once for part in parts.values())
        self.keeps_state = any(part.keeps_state for part in parts.values())
        self.labels = {
            name: part.labels[own]
            for step, part in parts.items()
            for own, name in step.outputs.items()
            if own in part.labels and name in outputs
        } | self._own_labels
        return Wiring(self, self._caller, parts, plan)

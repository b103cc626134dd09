"""One version of an ensemble, wired to whichever versions its steps' models serve just now."""

import hashlib
from collections.abc import Callable, Sequence
from functools import lru_cache

from inferbus.bus.base import MAX_QUEUED, Bus, Delivery
from inferbus.caller import Caller
from inferbus.protocol.protos import Message
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError, LoadError, quoted
from inferbus_workers.ensemble.branch import EnsembleBranch
from inferbus_workers.ensemble.grouping import Grouper
from inferbus_workers.ensemble.request import EnsembleRequest, Member, StepModel, Wiring
from inferbus_workers.instance import request_groups
from inferbus_workers.repository.ensemble_graph import Graph, Step, steps_of
from inferbus_workers.repository.signature import Accepted
from inferbus_workers.scheduling.version import ServedVersion, VersionSetup
from inferbus_workers.telemetry.statistics import Statistics

FindStepModel = Callable[[Step], StepModel]  # raises LoadError


class EnsembleScheduler(ServedVersion):
    def __init__(
        self,
        number: int,
        config: Message,
        labels: dict[str, list[str]],
        statistics: Statistics,
        bus: Bus,
        find: FindStepModel,
        setup: VersionSetup | None = None,
    ) -> None:
        super().__init__(number, config, labels, statistics, setup)
        self.steps = steps_of(config)
        self.broken = ""  # why, since a step was unloaded or changed
        self._own_labels = labels
        self._always_decoupled, self._always_once = self.decoupled, self.runs_once
        self._caller = Caller(bus, fetch_outputs=False)
        self._find = find
        self._wiring = self._wire()
        self._grouper = Grouper(self._rows_that_steps_take, self._start)

    @property
    def window(self) -> int:
        return MAX_QUEUED // 8  # a request only waits, and its steps' queues do the sharing

    @property
    def trouble(self) -> str:
        return next((f"{step}: {model.trouble}" for step, model in self._wiring.models.items() if model.trouble), "")

    @property
    def identity(self) -> bytes:
        of_steps = [model.identity for model in self._wiring.models.values()]
        return hashlib.sha256(b"".join([super().identity, *of_steps])).digest()

    def rewire(self) -> None:
        try:
            self._wiring, self.broken = self._wire(), ""
        except LoadError as error:
            self.broken = str(error)

    def schedule(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        if self.broken:
            problem = f"ensemble {quoted(self.config.name)} cannot run: {self.broken}"
            self.fail(delivery, InferError(Code.NOT_FOUND, problem), arrived_ns)
        else:
            self._grouper.add(delivery, accepted, arrived_ns)

    async def stop(self, error: InferError | None = None) -> None:
        """An ensemble holds nothing of its own."""

    def _start(self, accepted: Accepted, members: Sequence[Member], on_end: Callable[[], None] | None) -> None:
        if len(members) > 1 and (inputs := self._joined_inputs(members)) is not None:
            EnsembleBranch(EnsembleRequest(self._wiring, accepted, members, on_end), inputs).begin()
            return
        for member in members:
            EnsembleBranch(EnsembleRequest(self._wiring, accepted, (member,)), member[0].request.inputs).begin()
        if on_end is not None:  # nothing gains by waiting for groups of one
            on_end()

    def _joined_inputs(self, members: Sequence[Member]) -> list[Tensor] | None:
        # While the group formed, a step may have been reloaded, or a caller have left.
        if self.sees_each_request or any(delivery.cancelled for delivery, _ in members):
            return None
        return request_groups.join([delivery.request.inputs for delivery, _ in members])

    def _rows_that_steps_take(self) -> int:
        if self.sees_each_request or any(step.condition for step in self.steps):
            return 0
        return min(model.max_group_rows for model in self._wiring.models.values())

    def _wire(self) -> Wiring:
        models = {step: self._find(step) for step in self.steps}
        graph = Graph(self.config, {step: model.config for step, model in models.items()})
        plan = lru_cache(256)(graph.plan)
        outputs = tuple(output.name for output in self.config.output)
        self.decoupled = self._always_decoupled or any(model.decoupled for model in models.values())
        if self.decoupled or self.config.HasField("model_transaction_policy"):
            self.config.model_transaction_policy.decoupled = self.decoupled
        self.runs_once = self._always_once or any(model.runs_once for model in models.values())
        self.keeps_state = any(model.keeps_state for model in models.values())
        self.labels = {
            name: model.labels[own]
            for step, model in models.items()
            for own, name in step.outputs.items()
            if own in model.labels and name in outputs
        } | self._own_labels
        return Wiring(self, self._caller, models, plan)

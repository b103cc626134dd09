"""Runs an ensemble: each step is submitted to its model's queue as soon as its inputs exist."""

import time
from collections.abc import Mapping
from functools import lru_cache, partial

from inferbus.bus.base import MAX_QUEUED, Bus, Delivery
from inferbus.caller import Call, Caller
from inferbus.errors import InferError, quoted
from inferbus.messages import NO_COMPUTE, Compute, Reply, Request
from inferbus.protos import Message
from inferbus_workers.ensemble.graph import Graph, Step
from inferbus_workers.signature import Accepted
from inferbus_workers.statistics import Statistics
from inferbus_workers.version import CANCELLED, ServedVersion


class EnsembleScheduler(ServedVersion):
    def __init__(
        self,
        number: int,
        config: Message,
        labels: dict[str, list[str]],
        statistics: Statistics,
        bus: Bus,
        parts: Mapping[Step, ServedVersion],
    ) -> None:
        graph = Graph(config, {step: part.config for step, part in parts.items()})
        if any(part.config.model_transaction_policy.decoupled for part in parts.values()):
            config.model_transaction_policy.decoupled = True
        outputs = {output.name for output in config.output}
        inherited = {
            name: part.labels[own]
            for step, part in parts.items()
            for own, name in step.outputs.items()
            if own in part.labels and name in outputs
        }
        super().__init__(number, config, inherited | labels, statistics)
        self.caller = Caller(bus, fetch_outputs=False)
        self.parts = parts
        self.plan = lru_cache(256)(graph.plan)

    @property
    def window(self) -> int:
        return MAX_QUEUED // 8  # a run only waits, and its steps' queues do the sharing

    @property
    def trouble(self) -> str:
        return next((f"{step}: {part.trouble}" for step, part in self.parts.items() if part.trouble), "")

    def schedule(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        _Run(self, delivery, accepted, arrived_ns).start()

    async def stop(self) -> None:
        """An ensemble holds nothing of its own."""


class _Run:
    __slots__ = (
        "_accepted",
        "_arrived_ns",
        "_calls",
        "_compute",
        "_delivery",
        "_ensemble",
        "_plan",
        "_tensors",
        "_waits_for",
    )

    def __init__(self, ensemble: EnsembleScheduler, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        self._ensemble = ensemble
        self._delivery = delivery
        self._accepted = accepted
        self._arrived_ns = arrived_ns
        self._plan = ensemble.plan(accepted.outputs)
        self._waits_for = dict(self._plan.waits_for)
        self._tensors = {tensor.name: tensor for tensor in delivery.request.inputs}
        self._calls: dict[Step, Call] = {}
        self._compute = NO_COMPUTE

    def start(self) -> None:
        self._delivery.on_cancel = partial(self._fail, CANCELLED)
        for step, count in self._plan.waits_for.items():
            if not count and not self._publish(step):
                return

    def _publish(self, step: Step) -> bool:
        """Say whether the run goes on."""
        original, tensors = self._delivery.request, self._tensors
        signature, inputs = self._ensemble.parts[step].signature, []
        for own, name in step.inputs.items():
            if name in tensors:  # what was left out stays so; the step's model decides whether that will do
                inputs.append(signature.adapt(own, tensors[name]))
        request = Request(
            step.model,
            inputs,
            step.version,
            self._plan.wanted[step],
            original.id,
            original.parameters,
            max(0.0, original.timeout_s - (time.monotonic_ns() - self._arrived_ns) / 1e9),
        )
        try:
            self._calls[step] = self._ensemble.caller.call(request, partial(self._replied, step))
        except InferError as error:
            self._fail_in(step, error)
            return False
        return True

    def _replied(self, step: Step, reply: Reply) -> None:
        del self._calls[step]
        if reply.error is not None:
            self._fail_in(step, reply.error)
            return
        for tensor in reply.outputs:
            if name := step.outputs.get(tensor.name):
                self._tensors[name] = tensor
        before, spent = self._compute, reply.compute
        self._compute = Compute(
            before.input_ns + spent.input_ns, before.infer_ns + spent.infer_ns, before.output_ns + spent.output_ns
        )
        for later in self._plan.unblocks[step]:
            self._waits_for[later] -= 1
            if not self._waits_for[later] and not self._publish(later):
                return
        if not self._calls:
            self._finish()

    def _finish(self) -> None:
        ensemble, tensors, rows = self._ensemble, self._tensors, self._accepted.rows
        adapt = ensemble.signature.adapt
        outputs = [adapt(name, tensors[name], True) for name in self._accepted.outputs if name in tensors]
        compute = self._compute
        ensemble.statistics.succeeded(1, rows, time.monotonic_ns() - self._arrived_ns, 0, compute)
        ensemble.statistics.executed(rows, compute)
        self._delivery.respond(Reply(outputs, ensemble.number, compute))

    def _fail_in(self, step: Step, error: InferError) -> None:
        self._fail(InferError(error.code, f"in ensemble {quoted(self._ensemble.config.name)}, {step}: {error}"))

    def _fail(self, error: InferError) -> None:
        calls, self._calls = self._calls, {}
        for call in calls.values():
            call.cancel()
        self._ensemble.fail(self._delivery, error, self._arrived_ns)

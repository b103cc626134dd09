"""One request to an ensemble: its calls, its replies and its end."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from inferbus.bus.base import Delivery
from inferbus.caller import Call, Caller
from inferbus.protocol import flow
from inferbus.protocol.context import CallContext
from inferbus.protocol.messages import NO_COMPUTE, Reply, Request, sequence_of
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import InferError, quoted
from inferbus_workers.ensemble.part import StepModel
from inferbus_workers.repository.ensemble_graph import Plan, Step
from inferbus_workers.repository.signature import Accepted
from inferbus_workers.scheduling.version import CANCELLED, ServedVersion


class Wiring(NamedTuple):
    ensemble: ServedVersion
    caller: Caller
    parts: Mapping[Step, StepModel]
    plan: Callable[[tuple[str, ...]], Plan]


class EnsembleRequest:
    __slots__ = (
        "_arrived_ns",
        "_credit",
        "_give_up_claim",
        "_responded",
        "_sent",
        "accepted",
        "blocked",
        "calls",
        "compute",
        "delivery",
        "over",
        "plan",
        "request",
        "weight",
        "wiring",
    )

    def __init__(self, wiring: Wiring, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        self.wiring = wiring
        self.delivery = delivery
        self.request = delivery.request
        self.accepted = accepted
        self.plan = wiring.plan(accepted.outputs)
        self.calls: dict[Step, Call] = {}
        self.compute = NO_COMPUTE
        self.weight = wiring.ensemble.statistics.step_weight()
        self.over = self._responded = False
        self.blocked: Callable[[], None] | None = None  # what to call once the caller has read more
        self._sent = self._credit = 0
        self._arrived_ns = arrived_ns
        # Its later requests must come to this worker too, or they could overtake it.
        in_sequence = wiring.ensemble.keeps_state and sequence_of(delivery.request) is not None
        self._give_up_claim = delivery.claim_sequence(lambda: None) if in_sequence else None

    def watch_caller(self) -> None:
        self.delivery.on_cancel = partial(self.fail, CANCELLED)
        if self.request.streamed:
            self.delivery.on_credit = self._take_credit
        if self.delivery.cancelled:  # while it waited for a convoy, or rode in one
            self.fail(CANCELLED)

    @property
    def is_ahead(self) -> bool:
        return self._sent - self._credit > flow.WINDOW

    def call(self, step: Step, tensors: Mapping[str, Tensor], on_reply: Callable[[Reply], None]) -> InferError | None:
        """Give the reason, if the step's queue refuses."""
        original, part, inputs = self.request, self.wiring.parts[step], []
        for own, name in step.inputs.items():
            if name in tensors:  # what was left out stays so; the step's model decides whether that will do
                inputs.append(part.signature.adapt(own, tensors[name]))
        request = Request(step.model, inputs, step.version, self.plan.wanted[step], original.id, original.parameters)
        request.streamed, request.members = part.decoupled, original.members
        CallContext.of(original, self._arrived_ns).pass_to(request)
        if request.trace is not None:
            on_reply = self.wiring.ensemble.tracer.continue_in(request, on_reply)
        try:
            call = self.calls[step] = self.wiring.caller.call(request, on_reply)
            if part.decoupled:
                call.hold(True)
        except InferError as error:
            return error.with_traceback(None)
        return None

    def respond(self, tensors: Mapping[str, Tensor] | None, final: bool) -> None:
        ensemble, compute, outputs = self.wiring.ensemble, self.compute, []
        for name in self.accepted.outputs if tensors else ():
            if tensors and name in tensors:
                outputs.append(ensemble.signature.adapt(name, tensors[name], True))
        if ensemble.drift is not None and outputs and not self._responded:
            ensemble.drift.offer(self.delivery.request, self.delivery.request.inputs, outputs)
        if ensemble.decoupled and outputs and not self._responded:
            self._responded = True
            ensemble.statistics.responded(0, time.monotonic_ns() - self._arrived_ns)
        if final:
            self._end()
            sent_ns = self._arrived_ns - self.delivery.queued_ns
            ensemble.statistics.succeeded((sent_ns,), self.accepted.rows, self._arrived_ns, compute)
            ensemble.statistics.executed(self.accepted.rows, compute)
        elif outputs:
            self._sent += flow.cost_of(outputs)
        if final or outputs:
            self.delivery.respond(Reply(outputs, ensemble.number, compute, None, final, tensors is None))

    def fail_in(self, step: Step, error: InferError) -> None:
        self.fail(InferError(error.code, f"in ensemble {quoted(self.wiring.ensemble.config.name)}, {step}: {error}"))

    def fail(self, error: InferError) -> None:
        if not self.over:
            self._end()
            for call in self.calls.values():
                call.cancel()
            self.calls.clear()
            self.wiring.ensemble.fail(self.delivery, error, self._arrived_ns)

    def _take_credit(self, taken: int) -> None:
        self._credit, blocked, self.blocked = taken, self.blocked, None
        if blocked is not None:
            blocked()

    def _end(self) -> None:
        self.over, self.blocked = True, None
        if self._give_up_claim is not None:
            self._give_up_claim()

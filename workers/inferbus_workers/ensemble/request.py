"""A group of one or more like requests to an ensemble: its calls, its replies and its end."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from inferbus.bus.base import Delivery, OnReply
from inferbus.caller import Call, Caller
from inferbus.protocol import flow
from inferbus.protocol.context import CallContext
from inferbus.protocol.messages import NO_COMPUTE, Compute, Pins, Reply, Request, sequence_of
from inferbus.protocol.pins import merged
from inferbus.protocol.protos import Message
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import InferError, quoted
from inferbus_workers.instance import request_groups
from inferbus_workers.repository.ensemble_graph import Plan, Step
from inferbus_workers.repository.signature import Accepted, Signature
from inferbus_workers.scheduling.version import CANCELLED, ServedVersion

CANCEL_GRACE_S = 0.05  # a caller who leaves stops the steps that others wait for only if they are not over by then

Member = tuple[Delivery, int]  # of a group, and when it arrived


class StepModel(Protocol):
    """What an ensemble knows of a step's model, which may be on any host."""

    config: Message
    signature: Signature
    labels: dict[str, list[str]]
    decoupled: bool
    runs_once: bool
    keeps_state: bool

    @property
    def trouble(self) -> str: ...

    @property
    def max_group_rows(self) -> int: ...

    @property
    def identity(self) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Wiring:
    ensemble: ServedVersion
    caller: Caller
    models: Mapping[Step, StepModel]
    plan: Callable[[tuple[str, ...]], Plan]


class EnsembleRequest:
    """Its members differ only in their ids, their deadlines and their tensors' contents."""

    __slots__ = (
        "_accepted",
        "_called",
        "_calls",
        "_compute",
        "_context",
        "_credit",
        "_grace",
        "_id",
        "_members",
        "_on_credit",
        "_on_end",
        "_other_ids",
        "_responded",
        "_sent",
        "count",
        "over",
        "plan",
        "weight",
        "wiring",
    )

    def __init__(
        self,
        wiring: Wiring,
        accepted: Accepted,
        members: Sequence[Member],
        on_end: Callable[[], None] | None = None,
        compute: Compute = NO_COMPUTE,
        called: Pins | None = None,
    ) -> None:
        self.wiring = wiring
        self.plan = wiring.plan(accepted.outputs)
        self.count = len(members)
        self.weight = wiring.ensemble.statistics.step_weight() * self.count  # 0 if its steps are not timed
        self.over = self._responded = False
        self._accepted = accepted
        self._members = members
        self._on_end = on_end
        self._compute = compute
        self._called = called
        self._calls: dict[Step, Call] = {}
        self._sent = self._credit = 0
        self._on_credit: Callable[[], None] | None = None
        self._grace: asyncio.TimerHandle | None = None
        delivery, arrived_ns = members[-1]
        ids, most_patient, on_cancel, is_cancelled = [], delivery.request, self._caller_left, False
        for delivery, _ in members:
            request, delivery.on_cancel = delivery.request, on_cancel
            ids.append(request.id)
            if request.timeout_s > most_patient.timeout_s:  # each caller times its own
                most_patient = request
            if request.streamed:
                delivery.on_credit = self._take_credit
            if delivery.cancelled:  # while its group formed, or before that was split
                is_cancelled = True
        self._id, self._other_ids = ids.pop(0), ids
        self._context = CallContext.of(most_patient, arrived_ns)
        if wiring.ensemble.keeps_state and sequence_of(most_patient) is not None:
            # Its later requests must come to this worker too, or they could overtake it.
            self._on_end = delivery.claim_sequence(lambda: None)
        if is_cancelled:
            on_cancel()

    def call(self, step: Step, tensors: Mapping[str, Tensor], on_reply: OnReply) -> InferError | None:
        """Give the reason, if the step's queue refuses."""
        context, model, inputs = self._context, self.wiring.models[step], []
        for own, name in step.inputs.items():
            if name in tensors:  # what was left out stays so; the step's model decides whether that will do
                inputs.append(model.signature.adapt(own, tensors[name]))
        request = Request(
            step.model,
            inputs,
            step.version,
            self.plan.wanted[step],
            self._id,
            context.parameters,
            streamed=model.decoupled,
            other_ids=self._other_ids,
        )
        context.pass_to(request)
        if request.trace is not None:
            on_reply = self.wiring.ensemble.tracer.continue_in(request, on_reply)
        try:
            call = self._calls[step] = self.wiring.caller.call(request, on_reply)
            if model.decoupled:
                call.hold(True)
        except InferError as error:
            return error.with_traceback(None)
        return None

    def call_ended(self, step: Step, timed_from_ns: int, reply: Reply) -> None:
        del self._calls[step]
        if reply.called:
            self.note_called(reply.called)
        if timed_from_ns and reply.error is None and reply.each is None:
            self.wiring.ensemble.statistics.stepped(step.index, timed_from_ns, reply.compute, self.weight)

    def note_called(self, called: Pins) -> None:
        self._called = merged(self._called, called)

    def add_compute(self, spent: Compute) -> None:
        before = self._compute
        self._compute = Compute(
            before.input_ns + spent.input_ns, before.infer_ns + spent.infer_ns, before.output_ns + spent.output_ns
        )

    def grant(self, step: Step, taken: int) -> None:
        self._calls[step].grant(taken)

    def waits_for_credit(self, on_credit: Callable[[], None]) -> bool:
        """Whether the caller has too many responses still to read. If so, `on_credit` is told when it has read more."""
        self._on_credit = on_credit if self._sent - self._credit > flow.WINDOW else None
        return self._on_credit is not None

    def respond(self, tensors: Mapping[str, Tensor] | None, final: bool) -> None:
        ensemble, compute, outputs = self.wiring.ensemble, self._compute, []
        for name in self._accepted.outputs if tensors else ():
            if tensors and name in tensors:
                outputs.append(ensemble.signature.adapt(name, tensors[name], True))
        if final:
            self._end()  # first, so that the steps work on the next group while this one is answered
        elif outputs:
            self._sent += flow.cost_of(outputs)
        else:
            return
        if is_first := outputs and not self._responded:
            self._responded = True
        replies, sent, drift = [], [], ensemble.drift if is_first else None
        each = iter(request_groups.split(outputs, self.count))
        for delivery, arrived_ns in self._members:
            own = next(each)
            if delivery.cancelled:
                ensemble.fail(delivery, CANCELLED, arrived_ns)
                continue
            if drift is not None:
                drift.offer(delivery.request, delivery.request.inputs, own)
            if is_first and ensemble.decoupled:
                ensemble.statistics.responded(0, time.monotonic_ns() - arrived_ns)
            sent.append(arrived_ns - delivery.queued_ns)
            replies.append((delivery, Reply(own, ensemble.number, compute, None, final, tensors is None)))
        if final and sent:
            ensemble.statistics.succeeded(sent, self._accepted.rows * len(sent), arrived_ns, compute)
            ensemble.statistics.executed(self._accepted.rows, compute, len(sent))
        for delivery, reply in replies:
            reply.called = self._called
            delivery.respond(reply)

    def fail_in(self, step: Step, error: InferError) -> None:
        self._fail(InferError(error.code, f"in ensemble {quoted(self.wiring.ensemble.config.name)}, {step}: {error}"))

    def split(self) -> "list[EnsembleRequest]":
        """End the group, whose calls must have ended, and give a request for each member."""
        self._end()
        return [
            EnsembleRequest(self.wiring, self._accepted, (each,), None, self._compute, self._called)
            for each in self._members
        ]

    def _fail(self, error: InferError) -> None:
        if not self.over:
            self._end()
            while self._calls:
                self._calls.popitem()[1].cancel()
            for delivery, arrived_ns in self._members:
                self.wiring.ensemble.fail(delivery, error, arrived_ns, called=self._called)

    def _caller_left(self) -> None:
        if all(delivery.cancelled for delivery, _ in self._members):
            self._fail(CANCELLED)
        elif self._grace is None and not self.over:
            self._grace = asyncio.get_running_loop().call_later(CANCEL_GRACE_S, self._abort_calls)

    def _abort_calls(self) -> None:
        """The models then see the cancellation, and the group splits as after any failed step."""
        for call in list(self._calls.values()):
            call.abort(CANCELLED)

    def _take_credit(self, taken: int) -> None:
        self._credit, on_credit, self._on_credit = taken, self._on_credit, None
        if on_credit is not None:
            on_credit()

    def _end(self) -> None:
        self.over, self._on_credit = True, None
        if self._grace is not None:
            self._grace.cancel()
        if self._on_end is not None:
            self._on_end()

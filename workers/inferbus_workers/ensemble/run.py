"""One request's way through an ensemble: each step is submitted to its model's queue as soon as its inputs exist."""

import copy
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from inferbus import flow
from inferbus.bus.base import MAX_QUEUED, Delivery
from inferbus.caller import Call, Caller
from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.messages import NO_COMPUTE, Compute, Reply, Request, sequence_of
from inferbus.tensors import ALWAYS_INLINE_BYTES, Tensor
from inferbus_workers.ensemble.graph import Plan, Step
from inferbus_workers.ensemble.part import Part
from inferbus_workers.scheduling.version import CANCELLED, ServedVersion
from inferbus_workers.signature import Accepted


class Wiring(NamedTuple):
    ensemble: ServedVersion
    caller: Caller
    parts: Mapping[Step, Part]
    plan: Callable[[tuple[str, ...]], Plan]


class Run:
    """Owns the request: its calls, its replies and its end."""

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
        "weight",
        "wiring",
    )

    def __init__(self, wiring: Wiring, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        self.wiring = wiring
        self.delivery = delivery
        self.accepted = accepted
        self.plan = wiring.plan(accepted.outputs)
        self.calls: dict[Step, Call] = {}
        self.compute = NO_COMPUTE
        self.weight = wiring.ensemble.statistics.step_weight()
        self.over = self._responded = False
        self.blocked: _Stream | None = None  # until the caller has read more
        self._sent = self._credit = 0
        self._arrived_ns = arrived_ns
        # Its later requests must come to this worker too, or they could overtake it.
        in_sequence = wiring.ensemble.keeps_state and sequence_of(delivery.request) is not None
        self._give_up_claim = delivery.claim_sequence(lambda: None) if in_sequence else None

    def start(self) -> None:
        self.delivery.on_cancel = partial(self.fail, CANCELLED)
        if self.delivery.request.streamed:
            self.delivery.on_credit = self._take_credit
        _Pass(self).start([step for step, count in self.plan.waits_for.items() if not count])

    @property
    def is_ahead(self) -> bool:
        return self._sent - self._credit > flow.WINDOW

    def call(self, step: Step, tensors: Mapping[str, Tensor], on_reply: Callable[[Reply], None]) -> None:
        original, part, inputs = self.delivery.request, self.wiring.parts[step], []
        for own, name in step.inputs.items():
            if name in tensors:  # what was left out stays so; the step's model decides whether that will do
                inputs.append(part.signature.adapt(own, tensors[name]))
        spent_s = 0 if original.streamed else (time.monotonic_ns() - self._arrived_ns) / 1e9
        request = Request(
            step.model,
            inputs,
            step.version,
            self.plan.wanted[step],
            original.id,
            original.parameters,
            max(0.0, original.timeout_s - spent_s),
            part.decoupled,
            background=original.background,
        )
        if original.trace is not None:
            request.trace = original.trace
            on_reply = self.wiring.ensemble.tracer.continue_in(request, on_reply)
        try:
            call = self.calls[step] = self.wiring.caller.call(request, on_reply)
            if part.decoupled:
                call.hold(True)
        except InferError as error:
            self.fail_in(step, error)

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
            blocked.pump()

    def _end(self) -> None:
        self.over, self.blocked = True, None
        if self._give_up_claim is not None:
            self._give_up_claim()


class _Pass:
    """Goes through the steps once. Each response of a decoupled step sends a copy on through the rest, in turn."""

    __slots__ = ("_parent", "_run", "_skipped", "_stream", "_tensors", "_unanswered", "_waits_for")

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tensors = {tensor.name: tensor for tensor in run.delivery.request.inputs}
        self._waits_for = dict(run.plan.waits_for)
        self._skipped: frozenset[str] = frozenset()  # the tensors of steps that did not run
        self._unanswered = 0
        self._stream: _Stream | None = None
        self._parent: _Stream | None = None

    def start(self, ready: list[Step]) -> None:
        run = self._run
        for step in ready:  # which grows as steps are skipped
            if (step.condition or self._skipped) and not self._should_run(step):
                self._skipped |= set(step.outputs.values())
                ready += self._unblocked_by(step)
            elif run.wiring.parts[step].decoupled:
                self._stream = _Stream(run, self, step)
            elif not run.over:
                self._unanswered += 1
                run.call(step, self._tensors, partial(self._replied, step, run.weight and time.monotonic_ns()))
        if self._unanswered or run.over:
            return
        if self._stream is not None:  # last, so that every copy finds all else done
            stream, self._stream = self._stream, None
            run.call(stream.step, self._tensors, stream.receive)
        else:
            self.end(self._tensors)

    def go_on_from(self, stream: "_Stream", reply: Reply) -> None:
        branch = copy.copy(self)
        branch._tensors, branch._waits_for, branch._parent = dict(self._tensors), dict(self._waits_for), stream
        branch._take(stream.step, reply)

    def end(self, tensors: Mapping[str, Tensor] | None) -> None:
        self._run.respond(tensors, final=self._parent is None)
        if self._parent is not None:
            self._parent.branch_ended()

    def _replied(self, step: Step, called_ns: int, reply: Reply) -> None:
        del self._run.calls[step]
        self._unanswered -= 1
        if reply.error is None:
            if called_ns:
                self._run.wiring.ensemble.statistics.stepped(step.index, called_ns, reply.compute, self._run.weight)
            self._take(step, reply)
        else:
            self._run.fail_in(step, reply.error)

    def _take(self, step: Step, reply: Reply) -> None:
        for tensor in reply.outputs:
            if name := step.outputs.get(tensor.name):
                self._tensors[name] = tensor
        before, spent = self._run.compute, reply.compute
        self._run.compute = Compute(
            before.input_ns + spent.input_ns, before.infer_ns + spent.infer_ns, before.output_ns + spent.output_ns
        )
        self.start(self._unblocked_by(step))

    def _unblocked_by(self, step: Step) -> list[Step]:
        ready = []
        for later in self._run.plan.unblocks[step]:
            self._waits_for[later] -= 1
            if not self._waits_for[later]:
                ready.append(later)
        return ready

    def _should_run(self, step: Step) -> bool:
        is_optional = self._run.wiring.parts[step].signature.is_optional
        lacking = [own for own, name in step.inputs.items() if name in self._skipped]
        if lacking and (len(lacking) == len(step.inputs) or not all(map(is_optional, lacking))):
            return False
        if step.condition is None:
            return True
        tensor = self._tensors.get(step.condition.tensor)
        if tensor is None or 0 in tensor.shape or tensor.datatype != "BOOL":
            return step.condition.expected == (tensor is not None and 0 not in tensor.shape)
        if len(tensor.data) > ALWAYS_INLINE_BYTES:
            self._run.fail_in(step, invalid(f"its condition has over {ALWAYS_INLINE_BYTES} values; expected one a row"))
            return False
        return step.condition.expected == any(tensor.view())


class _Stream:
    """The responses of a decoupled step that wait for their turn."""

    def __init__(self, run: Run, origin: _Pass, step: Step) -> None:
        self.step = step
        self._run = run
        self._origin = origin
        self._replies: deque[Reply] = deque()
        self._branch_runs = self._pumping = False
        self._taken = 0

    def receive(self, reply: Reply) -> None:
        if reply.error is None and len(self._replies) >= MAX_QUEUED:
            self._run.fail_in(self.step, InferError(Code.UNAVAILABLE, "it responds far faster than later steps run"))
            return
        self._replies.append(reply)
        if reply.final and not (reply.bare or reply.error):
            self._replies.append(Reply([], bare=True))
        self.pump()

    def branch_ended(self) -> None:
        self._branch_runs = False
        self.pump()

    def pump(self) -> None:
        if self._pumping:  # a branch with no steps left ends at once
            return
        self._pumping = True
        while self._replies and not (self._branch_runs or self._run.over):
            if self._run.is_ahead:
                self._run.blocked = self
                break
            reply = self._replies.popleft()
            if reply.error is not None:
                self._run.fail_in(self.step, reply.error)
            elif reply.bare:
                self._run.calls.pop(self.step)
                self._origin.end(None)
            else:
                self._branch_runs = True
                self._taken += flow.cost_of(reply.outputs)
                self._run.calls[self.step].grant(self._taken)
                self._origin.go_on_from(self, reply)
        self._pumping = False

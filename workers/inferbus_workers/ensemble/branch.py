"""A run's way through an ensemble: each step is submitted to its model's queue as soon as its inputs exist."""

import copy
import time
from collections import deque
from collections.abc import Mapping
from functools import partial

from inferbus.bus.base import MAX_QUEUED
from inferbus.protocol import flow
from inferbus.protocol.messages import Compute, Reply
from inferbus.protocol.tensors import ALWAYS_INLINE_BYTES, Tensor
from inferbus.system.errors import Code, InferError, invalid
from inferbus_workers.ensemble.request import EnsembleRequest
from inferbus_workers.repository.ensemble_graph import Step


class EnsembleBranch:
    """Goes through the steps once. Each response of a decoupled step sends a copy on through the rest, in turn."""

    __slots__ = ("_parent", "_run", "_skipped", "_stream", "_tensors", "_unanswered", "_waits_for")

    def __init__(self, run: EnsembleRequest) -> None:
        self._run = run
        self._tensors = {tensor.name: tensor for tensor in run.request.inputs}
        self._waits_for = dict(run.plan.waits_for)
        self._skipped: frozenset[str] = frozenset()  # the tensors of steps that did not run
        self._unanswered = 0
        self._stream: _Stream | None = None
        self._parent: _Stream | None = None

    def begin(self) -> None:
        self._run.watch_caller()
        self.start(self._first_steps())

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
                self._call(step)
        if self._unanswered or run.over:
            return
        if self._stream is not None:  # last, so that every copy finds all else done
            stream, self._stream = self._stream, None
            if error := run.call(stream.step, self._tensors, stream.receive):
                run.fail_in(stream.step, error)
        else:
            self.end(self._tensors)

    def go_on_from(self, stream: "_Stream", reply: Reply) -> None:
        branch = copy.copy(self)
        branch._tensors, branch._waits_for, branch._parent = dict(self._tensors), dict(self._waits_for), stream
        branch.start(branch._take(stream.step, reply))

    def end(self, tensors: Mapping[str, Tensor] | None) -> None:
        self._run.respond(tensors, final=self._parent is None)
        if self._parent is not None:
            self._parent.branch_ended()

    def _call(self, step: Step) -> None:
        run = self._run
        if error := run.call(step, self._tensors, partial(self._replied, step, run.weight and time.monotonic_ns())):
            self._refused(step, error)

    def _refused(self, step: Step, error: InferError) -> None:
        self._run.fail_in(step, error)

    def _replied(self, step: Step, called_ns: int, reply: Reply) -> None:
        del self._run.calls[step]
        self._unanswered -= 1
        if reply.error is None:
            if called_ns:
                self._run.wiring.ensemble.statistics.stepped(step.index, called_ns, reply.compute, self._run.weight)
            self.start(self._take(step, reply))
        else:
            self._run.fail_in(step, reply.error)

    def _take(self, step: Step, reply: Reply) -> list[Step]:
        """Give the steps that can now run."""
        for tensor in reply.outputs:
            if name := step.outputs.get(tensor.name):
                self._tensors[name] = tensor
        before, spent = self._run.compute, reply.compute
        self._run.compute = Compute(
            before.input_ns + spent.input_ns, before.infer_ns + spent.infer_ns, before.output_ns + spent.output_ns
        )
        return self._unblocked_by(step)

    def _first_steps(self) -> list[Step]:
        return [step for step, count in self._waits_for.items() if not count]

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

    def __init__(self, run: EnsembleRequest, origin: EnsembleBranch, step: Step) -> None:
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
                self._run.blocked = self.pump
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

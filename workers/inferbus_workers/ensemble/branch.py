"""A request's way through an ensemble: each step is submitted to its model's queue as soon as its inputs exist.

A group of several splits once a step fails it or answers its members differently. They go on singly from where they
are, so errors, reruns and queues follow the usual rules.
"""

import copy
import time
from collections import deque
from collections.abc import Mapping
from functools import partial

from inferbus.bus.base import MAX_QUEUED
from inferbus.protocol import flow
from inferbus.protocol.messages import Reply
from inferbus.protocol.tensors import ALWAYS_INLINE_BYTES, Tensor
from inferbus.system.errors import Code, InferError, invalid
from inferbus_workers.ensemble.request import EnsembleRequest
from inferbus_workers.instance import request_groups
from inferbus_workers.repository.ensemble_graph import Step


class EnsembleBranch:
    """Goes through the steps once. Each response of a decoupled step sends a copy on through the rest, in turn."""

    __slots__ = ("_parent", "_request", "_skipped", "_stream", "_tensors", "_unanswered", "_unshared", "_waits_for")

    def __init__(self, request: EnsembleRequest, tensors: list[Tensor]) -> None:
        self._request = request
        self._tensors: dict[str, Tensor] = {}
        for tensor in tensors:
            self._tensors[tensor.name] = tensor
        self._waits_for = request.plan.waits_for.copy()
        self._skipped: frozenset[str] = frozenset()  # the tensors of steps that did not run
        self._unanswered = 0
        self._unshared: dict[Step, Reply] | None = None  # the replies that each member must take by itself
        self._stream: _Stream | None = None
        self._parent: _Stream | None = None

    def begin(self) -> None:
        self.start([*self._request.plan.first])

    def start(self, ready: list[Step]) -> None:
        request = self._request
        for step in ready:  # which grows as steps are skipped
            if (step.condition or self._skipped) and not self._should_run(step):
                self._skipped |= set(step.outputs.values())
                ready += self._unblocked_by(step)
            elif request.wiring.models[step].decoupled:
                self._stream = _Stream(request, self, step)
            elif not request.over:
                on_reply = partial(self._replied, step, request.weight and time.monotonic_ns())
                if error := request.call(step, self._tensors, on_reply):
                    self._set_aside(step, Reply.failure(error))
                else:
                    self._unanswered += 1
        if self._unanswered or request.over:
            return
        if self._unshared is not None:
            self._split(self._unshared)
        elif self._stream is not None:  # last, so that every copy finds all else done
            stream, self._stream = self._stream, None
            if error := request.call(stream.step, self._tensors, stream.receive):
                request.fail_in(stream.step, error)
        else:
            self.end(self._tensors)

    def go_on_from(self, stream: "_Stream", reply: Reply) -> None:
        branch = copy.copy(self)
        branch._tensors, branch._waits_for, branch._parent = dict(self._tensors), dict(self._waits_for), stream
        branch.start(branch._take(stream.step, reply))

    def end(self, tensors: Mapping[str, Tensor] | None) -> None:
        self._request.respond(tensors, final=self._parent is None)
        if self._parent is not None:
            self._parent.branch_ended()

    def _replied(self, step: Step, timed_from_ns: int, reply: Reply) -> None:
        self._request.call_ended(step, timed_from_ns, reply)
        self._unanswered -= 1
        if reply.error is None and reply.each is None and self._unshared is None:
            self.start(self._take(step, reply))
        else:
            self._set_aside(step, reply)
            self.start([])

    def _set_aside(self, step: Step, reply: Reply) -> None:
        """Keep a reply until the group splits. A group of one cannot, so the step's error is its own."""
        if reply.error is not None and self._request.count == 1:
            self._request.fail_in(step, reply.error)
        else:
            self._unshared = (self._unshared or {}) | {step: reply}

    def _split(self, unshared: Mapping[Step, Reply]) -> None:
        count = self._request.count
        tensors = request_groups.split(list(self._tensors.values()), count)
        replies = {step: _each_reply(reply, count) for step, reply in unshared.items()}
        for place, request in enumerate(self._request.split()):
            branch, ready = EnsembleBranch(request, []), list[Step]()
            branch._tensors = dict(zip(self._tensors, tensors[place], strict=True))
            branch._waits_for = dict(self._waits_for)
            for step, each in replies.items():
                if each is None:
                    ready.append(step)
                elif error := each[place].error:
                    request.fail_in(step, error)
                else:
                    ready += branch._take(step, each[place])
            branch.start(ready)

    def _take(self, step: Step, reply: Reply) -> list[Step]:
        """Give the steps that can now run."""
        for tensor in reply.outputs:
            if name := step.outputs.get(tensor.name):
                self._tensors[name] = tensor
        self._request.add_compute(reply.compute)
        return self._unblocked_by(step)

    def _unblocked_by(self, step: Step) -> list[Step]:
        ready = []
        for later in self._request.plan.unblocks[step]:
            self._waits_for[later] -= 1
            if not self._waits_for[later]:
                ready.append(later)
        return ready

    def _should_run(self, step: Step) -> bool:
        is_optional = self._request.wiring.models[step].signature.is_optional
        lacking = [own for own, name in step.inputs.items() if name in self._skipped]
        if lacking and (len(lacking) == len(step.inputs) or not all(map(is_optional, lacking))):
            return False
        if step.condition is None:
            return True
        tensor = self._tensors.get(step.condition.tensor)
        if tensor is None or 0 in tensor.shape or tensor.datatype != "BOOL":
            return step.condition.expected == (tensor is not None and 0 not in tensor.shape)
        if len(tensor.data) > ALWAYS_INLINE_BYTES:
            problem = f"its condition has over {ALWAYS_INLINE_BYTES} values; expected one a row"
            self._request.fail_in(step, invalid(problem))
            return False
        return step.condition.expected == any(tensor.view())


class _Stream:
    """The responses of a decoupled step that wait for their turn."""

    def __init__(self, request: EnsembleRequest, origin: EnsembleBranch, step: Step) -> None:
        self.step = step
        self._request = request
        self._origin = origin
        self._replies: deque[Reply] = deque()
        self._branch_runs = self._pumping = False
        self._taken = 0

    def receive(self, reply: Reply) -> None:
        if reply.called:
            self._request.note_called(reply.called)
        if reply.error is None and len(self._replies) >= MAX_QUEUED:
            error = InferError(Code.UNAVAILABLE, "it responds far faster than later steps run")
            self._request.fail_in(self.step, error)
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
        while self._replies and not (self._branch_runs or self._request.over):
            if self._request.waits_for_credit(self.pump):
                break
            reply = self._replies.popleft()
            if reply.error is not None:
                self._request.fail_in(self.step, reply.error)
            elif reply.bare:
                self._request.call_ended(self.step, 0, reply)
                self._origin.end(None)
            else:
                self._branch_runs = True
                self._taken += flow.cost_of(reply.outputs)
                self._request.grant(self.step, self._taken)
                self._origin.go_on_from(self, reply)
        self._pumping = False


def _each_reply(reply: Reply, count: int) -> list[Reply] | None:
    """None if the group failed as a whole, so that each member has yet to try the step."""
    if reply.error or reply.each:
        return reply.each
    return [Reply(outputs, reply.version, reply.compute) for outputs in request_groups.split(reply.outputs, count)]

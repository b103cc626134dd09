"""Like requests that arrive together go through a quick ensemble as one bundle, until anything sets one apart.

They then go on singly from where they are, so errors, reruns and queues follow the usual rules.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from inferbus.bus.base import Delivery
from inferbus.protocol.messages import Reply
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import InferError
from inferbus_workers.ensemble.branch import EnsembleBranch
from inferbus_workers.ensemble.request import EnsembleRequest, Wiring
from inferbus_workers.instance import bundles
from inferbus_workers.repository.ensemble_graph import Step
from inferbus_workers.repository.signature import Accepted
from inferbus_workers.scheduling.version import CANCELLED

LEAVING_GRACE_S = 0.05  # a caller who leaves stops the others' work only if it is not over by then


Member = tuple[Delivery, int]  # and when it arrived


def depart(wiring: Wiring, accepted: Accepted, members: Sequence[Member], on_end: Callable[[], None]) -> None:
    """Their requests must differ only in their ids, their deadlines and their tensors' contents."""
    apart = wiring.ensemble.sees_each_request  # a step may have been reloaded while they gathered
    if len(members) > 1 and not (apart or any(delivery.cancelled for delivery, _ in members)):
        columns = zip(*[delivery.request.inputs for delivery, _ in members], strict=True)
        inputs = list(filter(None, map(bundles.joined, columns)))
        if len(inputs) == len(members[0][0].request.inputs):
            _Convoy(wiring, accepted, members, inputs, on_end).begin()
            return
    for delivery, arrived_ns in members:
        EnsembleBranch(EnsembleRequest(wiring, delivery, accepted, arrived_ns)).begin()
    on_end()


class _Convoy(EnsembleBranch):
    __slots__ = ("_grace", "_left_ns", "_members", "_on_end", "_unlike")

    def __init__(
        self,
        wiring: Wiring,
        accepted: Accepted,
        members: Sequence[Member],
        inputs: list[Tensor],
        on_end: Callable[[], None],
    ) -> None:
        last, self._left_ns = members[-1]
        run, requests = EnsembleRequest(wiring, last, accepted, self._left_ns), []
        for delivery, _ in members:
            requests.append(delivery.request)
            delivery.on_cancel = self._one_left
        timeout_s = max([request.timeout_s for request in requests])  # each caller times its own
        run.request = replace(run.request, inputs=inputs, timeout_s=timeout_s, members=[each.id for each in requests])
        run.weight *= len(members)
        super().__init__(run)
        self._members = members
        self._on_end = on_end
        self._unlike: dict[Step, Reply] = {}  # the answers that cannot be shared
        self._grace: asyncio.TimerHandle | None = None

    def begin(self) -> None:
        self.start(self._first_steps())

    def end(self, tensors: Mapping[str, Tensor] | None) -> None:
        self._run.over = True
        if self._grace is not None:
            self._grace.cancel()
        self._on_end()  # first, so that the steps work on the next while these are answered
        self._scatter() if self._unlike else self._answer()

    def _replied(self, step: Step, called_ns: int, reply: Reply) -> None:
        if reply.error or reply.members or self._unlike:
            del self._run.calls[step]
            self._set_aside(step, reply)
            self.start([])
        else:
            super()._replied(step, called_ns, reply)

    def _refused(self, step: Step, error: InferError) -> None:
        self._set_aside(step, Reply.failure(error))

    def _set_aside(self, step: Step, reply: Reply) -> None:
        self._unanswered -= 1
        self._unlike[step] = reply

    def _one_left(self) -> None:
        if self._grace is None and not self._run.over:
            self._grace = asyncio.get_running_loop().call_later(LEAVING_GRACE_S, self._give_up)

    def _give_up(self) -> None:
        while self._run.calls:
            step, call = self._run.calls.popitem()
            call.cancel()
            self._refused(step, CANCELLED)
        self.start([])

    def _answer(self) -> None:
        run, count, sent = self._run, len(self._members), list[int]()
        ensemble, compute = run.wiring.ensemble, run.compute
        given = [name for name in run.accepted.outputs if name in self._tensors]
        columns = [bundles.parted(ensemble.signature.adapt(name, self._tensors[name], True), count) for name in given]
        for (delivery, arrived_ns), *outputs in zip(self._members, *columns, strict=True):
            if delivery.cancelled:
                ensemble.fail(delivery, CANCELLED, arrived_ns)
            else:
                sent.append(arrived_ns - delivery.queued_ns)
                delivery.respond(Reply(outputs, ensemble.number, compute))
        if sent:
            ensemble.statistics.succeeded(sent, run.accepted.rows * len(sent), self._left_ns, compute)
            ensemble.statistics.executed(run.accepted.rows, compute, len(sent))

    def _scatter(self) -> None:
        count = len(self._members)
        tensors = {name: bundles.parted(tensor, count) for name, tensor in self._tensors.items()}
        replies = {step: _replies_in(reply, count) for step, reply in self._unlike.items()}
        for place, (delivery, arrived_ns) in enumerate(self._members):
            run = EnsembleRequest(self._run.wiring, delivery, self._run.accepted, arrived_ns)
            run.compute, single, ready = self._run.compute, EnsembleBranch(run), list[Step]()
            single._tensors = {name: parts[place] for name, parts in tensors.items()}
            single._waits_for = dict(self._waits_for)
            run.watch_caller()
            for step, each in replies.items():
                if each is None:
                    ready.append(step)
                elif error := each[place].error:
                    run.fail_in(step, error)
                else:
                    ready += single._take(step, each[place])
            single.start(ready)


def _replies_in(reply: Reply, count: int) -> list[Reply] | None:
    """None if the bundle failed as a whole, so that each member has yet to try the step."""
    if reply.error or reply.members:
        return reply.members
    columns = [bundles.parted(tensor, count) for tensor in reply.outputs]
    return [Reply([column[place] for column in columns], reply.version, reply.compute) for place in range(count)]

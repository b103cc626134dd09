"""What a Python model asks of the server, carried over its instance's channel."""

import weakref
from collections.abc import Callable

from inferbus.protocol import flow
from inferbus.protocol.arrays import to_array
from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import Request
from inferbus.protocol.segments import Segment
from inferbus.transfer.pool import Pool
from inferbus_workers.backends.base import Arrays
from inferbus_workers.instance import frames
from inferbus_workers.instance.worker_channel import WorkerChannel
from triton_python_backend_utils import _origins
from triton_python_backend_utils._host import Response


class WorkerServer:
    def __init__(self, channel: WorkerChannel, pool: Pool) -> None:
        self._channel = channel
        self._pool = pool

    def infer(self, request: Request, inputs: Arrays, named: _origins.Origins) -> "Call":
        _origins.has_called = True
        work = _origins.Work(named, True) if named else _origins.current()
        origins = [
            frames.Origin(number, tenant_in(parameters), (parameters or {}).get("sequence_id"))
            for number, parameters in work.origins.items()
        ]
        tenants = {origin.tenant for origin in origins if work.sure} if _origins.has_tenants else {""}
        tenant = tenants.pop() if len(tenants) == 1 else None
        lent: list[Segment] = []
        request.inputs = frames.to_tensors(list(inputs), inputs, self._pool, tenant, lent)
        call = self._channel.open_call()
        self._channel.send(frames.Infer(call, request, origins, work.sure, bool(named)), lent)
        return Call(self._channel, call)

    def control(self, action: str, model: str, argument: str, files: dict[str, bytes]) -> float:
        return self._ask(lambda call: frames.Control(call, action, model, argument, files))

    def open_metric(self, definition: str) -> int:
        return int(self._ask(lambda call: frames.OpenMetric(call, definition)))

    def update_metric(self, metric: int, action: str, value: float) -> None:
        self._channel.send(frames.UpdateMetric(metric, action, value))

    def read_metric(self, metric: int) -> float:
        return self._ask(lambda call: frames.ReadMetric(call, metric))

    def _ask(self, question: Callable[[int], frames.Frame]) -> float:
        self._channel.send(question(call := self._channel.open_call()))
        answer = self._channel.next_answer(call)
        if answer.failure:
            raise answer.failure.as_error()
        return answer.value


class Call:
    def __init__(self, channel: WorkerChannel, number: int) -> None:
        self._channel = channel
        self._number = number
        self._taken = self._granted = 0
        self._abandon = weakref.finalize(self, channel.abandon_call, number)  # a stream that nobody reads is stopped
        self._abandon.atexit = False

    def next(self) -> Response:
        answer = self._channel.next_answer(self._number)
        self._taken += flow.cost_of(answer.outputs)
        if not answer.final and self._taken - self._granted >= flow.GRANT_EVERY:
            self._granted = self._taken
            self._channel.send(frames.Credit(self._number, self._taken))
        arrays = {tensor.name: to_array(tensor) for tensor in answer.outputs}
        return Response(arrays, answer.failure.as_error() if answer.failure else None, answer.final, answer.parameters)

    def cancel(self) -> None:
        self._abandon()

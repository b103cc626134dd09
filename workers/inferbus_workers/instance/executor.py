"""Runs one batch in an instance process: from frames to arrays, through the backend, and back."""

import time
import weakref
from collections.abc import Sequence
from functools import partial

from inferbus.arrays import from_array, to_array
from inferbus.errors import Code, InferError
from inferbus.memory.pool import SHARE_FROM_BYTES, Pool
from inferbus.memory.segments import Segment
from inferbus.messages import Compute
from inferbus.tensors import Tensor
from inferbus_workers.backends.base import Arrays, Backend, Item, ModelSpec, describe_exception
from inferbus_workers.instance.frames import Failure, Results, Task, by_reference, resolve_references
from inferbus_workers.instance.line import Line


class Executor:
    def __init__(self, backend: Backend, spec: ModelSpec, pool: Pool, line: Line) -> None:
        self._backend = backend
        self._spec = spec
        self._pool = pool
        self._line = line

    def run(self, tasks: list[Task], fds: list[int]) -> None:
        watched = _map_inputs(tasks, fds) if fds else ()
        outputs: list[Segment] = []
        try:
            results = self._execute(tasks, outputs)
        except InferError as error:
            results = Results([], failure=_failure(error))
        except Exception as error:
            results = Results([], failure=_failure(InferError(Code.INTERNAL, describe_exception(error, self._spec))))
        tasks.clear()
        # A model that keeps an input keeps its memory, which the sender must then not fill again.
        results.retained = tuple(index for index, segment in enumerate(watched) if segment()) if fds else ()
        results.first_lease = self._line.next_lease
        self._line.send(results, outputs)

    def _execute(self, tasks: list[Task], outputs: list[Segment]) -> Results:
        began_ns, is_cancelled = time.monotonic_ns(), self._line.is_cancelled
        results: list[list[Tensor] | Failure] = [[]] * len(tasks)
        items: dict[int, Item] = {}
        for index, task in enumerate(tasks):
            arrays = {}
            try:
                for tensor in task.inputs:
                    arrays[tensor.name] = to_array(tensor)
            except InferError as error:
                results[index] = _failure(error)
            else:
                cancelled = partial(is_cancelled, index)
                items[index] = Item(arrays, task.outputs, task.rows, task.id, task.parameters, cancelled)
        decoded_ns = time.monotonic_ns()
        answers = self._backend.execute(list(items.values())) if items else ()
        executed_ns = time.monotonic_ns()
        for (index, item), answer in zip(items.items(), answers, strict=True):
            results[index] = self._encode(item, answer, outputs)
        return Results(
            results, Compute(decoded_ns - began_ns, executed_ns - decoded_ns, time.monotonic_ns() - executed_ns)
        )

    def _encode(self, item: Item, answer: Arrays | InferError, outputs: list[Segment]) -> list[Tensor] | Failure:
        if isinstance(answer, InferError):
            return _failure(answer)
        tensors = []
        try:
            for name in item.outputs:
                if name in answer:
                    tensor = from_array(name, answer[name])
                    if len(tensor.data) >= SHARE_FROM_BYTES:
                        tensor = by_reference(tensor, self._pool, outputs)
                    elif type(tensor.data) is memoryview:  # a view of an input would look like one that is kept
                        tensor.data = bytes(tensor.data)
                    tensors.append(tensor)
        except InferError as error:
            code = error.code if error.code is Code.UNAVAILABLE else Code.INTERNAL  # never the caller's mistake
            return Failure(code, error.message)
        return tensors


def _map_inputs(tasks: list[Task], fds: list[int]) -> Sequence[weakref.ref[Segment]]:
    segments = [Segment.received(fd) for fd in fds]
    for task in tasks:
        resolve_references(task.inputs, segments)
    return [weakref.ref(segment) for segment in segments]


def _failure(error: InferError) -> Failure:
    return Failure(error.code, error.message)

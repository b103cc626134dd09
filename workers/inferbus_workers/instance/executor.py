"""Runs one batch in an instance process: from frames to arrays, through the backend, and back."""

import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from inferbus.arrays import from_array, to_array
from inferbus.errors import Code, InferError
from inferbus.memory.pool import Pool
from inferbus.memory.segments import Segment
from inferbus_workers.backends.base import Arrays, Backend, Item, ModelSpec, describe_exception
from inferbus_workers.instance.frames import Kind, read_tensor, tensor_fields
from inferbus_workers.instance.line import Line

_Fields = tuple[object, ...]


class Executor:
    def __init__(self, backend: Backend, spec: ModelSpec, pool: Pool, line: Line) -> None:
        self._backend = backend
        self._spec = spec
        self._pool = pool
        self._line = line

    def run(self, tasks: Sequence[Any], fds: list[int]) -> None:
        inputs = [Segment.received(fd) for fd in fds]
        watched = [weakref.ref(segment) for segment in inputs]
        outputs: list[Segment] = []
        failure, results, compute = None, list[_Fields](), (0, 0, 0)
        try:
            results, compute = self._execute(tasks, inputs, outputs)
        except InferError as error:
            failure = _error_fields(error)
        except Exception as error:
            failure = _error_fields(InferError(Code.INTERNAL, describe_exception(error, self._spec)))
        del inputs
        # A model that keeps an input keeps its memory, which the sender must then not fill again.
        retained = [index for index, segment in enumerate(watched) if segment() is not None]
        self._line.send(Kind.RESULTS, failure, results, compute, self._line.next_lease, retained, segments=outputs)

    def _execute(
        self, tasks: Sequence[Any], inputs: list[Segment], outputs: list[Segment]
    ) -> tuple[list[_Fields], tuple[int, int, int]]:
        began_ns = time.monotonic_ns()
        results: list[_Fields] = [()] * len(tasks)
        items: dict[int, Item] = {}
        for index, (tensors, wanted, rows, request_id, parameters) in enumerate(tasks):
            try:
                arrays = {fields[0]: to_array(read_tensor(fields, inputs.__getitem__)) for fields in tensors}
            except InferError as error:
                results[index] = _error_fields(error), ()
            else:
                is_cancelled = partial(self._line.is_cancelled, index)
                items[index] = Item(arrays, wanted, rows, request_id, parameters, is_cancelled)
        decoded_ns = time.monotonic_ns()
        answers = self._backend.execute(list(items.values())) if items else ()
        executed_ns = time.monotonic_ns()
        for (index, item), answer in zip(items.items(), answers, strict=True):
            results[index] = self._encode(item, answer, outputs)
        return results, (decoded_ns - began_ns, executed_ns - decoded_ns, time.monotonic_ns() - executed_ns)

    def _encode(self, item: Item, answer: Arrays | InferError, outputs: list[Segment]) -> _Fields:
        if isinstance(answer, InferError):
            return _error_fields(answer), ()
        try:
            tensors = [from_array(name, answer[name]) for name in item.outputs if name in answer]
            return None, [tensor_fields(tensor, self._pool, outputs) for tensor in tensors]
        except InferError as error:
            code = error.code if error.code is Code.UNAVAILABLE else Code.INTERNAL  # never the caller's mistake
            return (code, error.message), ()


def _error_fields(error: InferError) -> tuple[int, str]:
    return error.code, error.message

"""Runs one batch in an instance process: from frames to arrays, through the backend, and back."""

import time
import weakref
from collections.abc import Sequence
from functools import partial

from inferbus.arrays import to_array
from inferbus.errors import Code, InferError, quoted, sendable
from inferbus.memory.pool import Pool
from inferbus.memory.segments import Segment
from inferbus.messages import TENANT, Compute
from inferbus.tensors import Tensor
from inferbus_workers.backends.base import (
    Arrays,
    Backend,
    Config,
    DeviceLost,
    Item,
    Later,
    ModelSpec,
    WithParameters,
    describe_exception,
)
from inferbus_workers.instance.frames import Failure, Fatal, Results, Task, resolve_references, to_tensors
from inferbus_workers.instance.line import Line
from inferbus_workers.instance.padded import PaddedBackend
from inferbus_workers.instance.splitting import SplittingBackend, may_use_gpu
from inferbus_workers.instance.stream import ResponseStream
from inferbus_workers.padding import read_padding

_AT_MOST_ONCE = "inferbus.at_most_once"


class Executor:
    def __init__(self, backend: Backend, spec: ModelSpec, config: Config, pool: Pool, line: Line) -> None:
        self.spec = spec
        self.pool = pool
        self.line = line
        padding = read_padding(config)
        self._execute = PaddedBackend(backend, padding).execute if padding else backend.execute
        self._decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        self._paced = "sequence_batching" not in config  # there one waiting stream would hold up every slot
        if may_use_gpu(spec):
            runs_once = self._decoupled or "sequence_batching" in config or spec.switch_parameter(_AT_MOST_ONCE, False)
            self._execute = SplittingBackend(spec.name, self._execute, may_rerun=not runs_once).execute

    def run(self, tasks: list[Task], fds: list[int]) -> None:
        watched = _map_inputs(tasks, fds) if fds else ()
        outputs: list[Segment] = []
        try:
            results = self._run(tasks, outputs)
        except DeviceLost as error:
            describe_exception(error, self.spec)
            self.line.send(Fatal(sendable(str(error))))
            return
        tasks.clear()
        # A model that keeps an input keeps its memory, which the sender must then not fill again.
        results.retained = tuple(index for index, segment in enumerate(watched) if segment()) if fds else ()
        self.line.send(results, outputs)

    def encode(self, wanted: Sequence[str], answer: Arrays | InferError, lent: list[Segment]) -> list[Tensor] | Failure:
        if isinstance(answer, InferError):
            return Failure.of(answer)
        try:
            return to_tensors(wanted, answer, self.pool, lent)
        except InferError as error:
            code = error.code if error.code is Code.UNAVAILABLE else Code.INTERNAL  # never the caller's mistake
            return Failure(code, error.message)

    def _run(self, tasks: list[Task], outputs: list[Segment]) -> Results:
        began_ns, done = time.monotonic_ns(), Results([[]] * len(tasks))
        items = self._decode(tasks, done)
        decoded_ns = time.monotonic_ns()
        try:
            answers = self._execute(list(items.values())) if items else ()
            executed_ns = time.monotonic_ns()
            for (index, item), answer in zip(items.items(), answers, strict=True):
                if not isinstance(answer, Later):
                    done.results[index] = self.encode(item.outputs, answer, outputs)
                if type(answer) is WithParameters:
                    done.parameters = (done.parameters or {}) | {tasks[index].number: answer.parameters}
                if isinstance(item.stream, ResponseStream):
                    item.stream.after_execute(answer)
                if answer is Later.RESCHEDULED:
                    done.rescheduled += (index,)
        except DeviceLost:
            raise
        except Exception as error:
            return self._failed(list(items.values()), error)
        done.compute = Compute(decoded_ns - began_ns, executed_ns - decoded_ns, time.monotonic_ns() - executed_ns)
        return done

    def _decode(self, tasks: list[Task], done: Results) -> dict[int, Item]:
        items, is_cancelled = {}, self.line.is_cancelled
        for index, task in enumerate(tasks):
            arrays, stream = (
                {},
                ResponseStream(self.spec.name, self.line, self.encode, task, self._paced) if self._decoupled else None,
            )
            try:
                for tensor in task.inputs:
                    arrays[tensor.name] = to_array(tensor)
            except InferError as error:
                done.results[index] = Failure.of(error)
                if stream is not None:
                    stream.send(error, final=True)
            else:
                cancelled = partial(is_cancelled, task.number)
                items[index] = Item(arrays, task.outputs, task.rows, task.id, task.parameters, cancelled, stream)
        return items

    def _failed(self, items: list[Item], error: Exception) -> Results:
        if not isinstance(error, InferError):
            error = InferError(Code.INTERNAL, describe_exception(error, self.spec))
        # The model's words may quote any request of the batch. One that wants no outputs only fills a sequence's slot.
        if len({(item.parameters or {}).get(TENANT) for item in items if item.outputs}) > 1:
            problem = f"model {quoted(self.spec.name)} failed on a batch that also held other tenants' requests"
            error = InferError(error.code, f"{problem}; see the worker's log")
        for item in items:
            if item.stream is not None and not item.stream.closed:
                item.stream.send(error, final=True)
        return Results([], failure=Failure.of(error))


def _map_inputs(tasks: list[Task], fds: list[int]) -> Sequence[weakref.ref[Segment]]:
    segments = [Segment.received(fd) for fd in fds]
    for task in tasks:
        resolve_references(task.inputs, segments)
    return [weakref.ref(segment) for segment in segments]

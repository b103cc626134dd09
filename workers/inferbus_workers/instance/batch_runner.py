"""Runs one batch in an instance process: from frames to arrays, through the backend, and back."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from inferbus.protocol.arrays import to_array
from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import Compute, Request
from inferbus.protocol.segments import Segment
from inferbus.system.errors import Code, InferError, sendable
from inferbus.transfer.pool import Pool
from inferbus_workers.backends.base import (
    Arrays,
    Backend,
    BatchError,
    Config,
    DeviceLost,
    Item,
    Later,
    ModelSpec,
    WithParameters,
    describe_exception,
)
from inferbus_workers.instance import request_groups
from inferbus_workers.instance.frames import (
    Failure,
    Fatal,
    Result,
    Results,
    Scope,
    resolve_references,
    to_tensors,
)
from inferbus_workers.instance.padded import PaddedBackend
from inferbus_workers.instance.splitting import SplittingBackend, may_use_gpu
from inferbus_workers.instance.stream import ResponseStream
from inferbus_workers.instance.worker_channel import WorkerChannel
from inferbus_workers.parameters.padding import read_padding
from inferbus_workers.parameters.safety import runs_at_most_once

Answer = Arrays | InferError | Later


class BatchRunner:
    def __init__(self, backend: Backend, spec: ModelSpec, config: Config, pool: Pool, channel: WorkerChannel) -> None:
        self.spec = spec
        self.pool = pool
        self.channel = channel
        padding = read_padding(config)
        self._execute = PaddedBackend(backend, padding).execute if padding else backend.execute
        self._decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        self._paced = "sequence_batching" not in config  # there one waiting stream would hold up every slot
        if may_use_gpu(spec):
            runs_once = self._decoupled or "sequence_batching" in config or runs_at_most_once(config)
            self._execute = SplittingBackend(spec.name, self._execute, may_rerun=not runs_once).execute

    def run(self, requests: list[Request], fds: list[int]) -> None:
        released = _map_inputs(requests, fds) if fds else ()
        outputs: list[Segment] = []
        try:
            results = self._run(requests, outputs)
        except DeviceLost as error:
            describe_exception(error, self.spec)
            self.channel.send(Fatal(sendable(str(error))))
            return
        requests.clear()
        results.released = tuple(released)  # not the inputs that the model has kept
        self.channel.send(results, outputs)

    def encode(self, request: Request, answer: Arrays | InferError, lent: list[Segment]) -> Result:
        if isinstance(answer, InferError):
            return Failure.of(answer)
        tenant = tenant_in(request.parameters) if request.parameters else ""
        try:
            return to_tensors(request.outputs, answer, self.pool, tenant, lent)
        except InferError as error:
            code = error.code if error.code is Code.UNAVAILABLE else Code.INTERNAL  # never the caller's mistake
            return Failure(code, error.message)

    def _run(self, requests: list[Request], lent: list[Segment]) -> Results:
        began_ns, done = time.monotonic_ns(), Results([[[]]] * len(requests))
        items, places = self._decode(requests, done)
        decoded_ns = time.monotonic_ns()
        try:
            answers = self._execute(items) if items else ()
            executed_ns = time.monotonic_ns()
            if len(answers) != len(items):
                raise ValueError(f"the backend gave {len(answers)} answers to {len(items)} requests")
            for index, first in places.items():
                request, answer = requests[index], answers[first]
                if request.other_ids:
                    own = answers[first : first + 1 + len(request.other_ids)]
                    done.results[index] = self._encode_group(request, own, lent)
                elif type(answer) is dict and not self._decoupled:
                    done.results[index] = [self.encode(request, answer, lent)]
                else:
                    self._note_unusual(done, index, request, items[first], answer, lent)
        except DeviceLost:
            raise
        except Exception as error:
            return self._failed(items, error)
        done.compute = Compute(decoded_ns - began_ns, executed_ns - decoded_ns, time.monotonic_ns() - executed_ns)
        return done

    def _decode(self, requests: list[Request], done: Results) -> tuple[list[Item], dict[int, int]]:
        """Also give where each sound request's items begin, by its index."""
        items: list[Item] = []
        places, stream, is_cancelled = {}, None, self.channel.is_cancelled
        for index, request in enumerate(requests):
            first, cancelled = len(items), partial(is_cancelled, request.number)
            if self._decoupled:
                stream = ResponseStream(self.spec.name, self.channel, self.encode, request, self._paced)
            try:
                if request.other_ids:
                    items += request_groups.split_into_items(request, cancelled)
                else:
                    arrays = {}
                    for tensor in request.inputs:
                        arrays[tensor.name] = to_array(tensor)
                    items.append(
                        Item(
                            arrays,
                            request.outputs,
                            request.rows,
                            request.id,
                            request.parameters,
                            cancelled,
                            stream,
                            request.number,
                        )
                    )
                places[index] = first
            except InferError as error:
                done.results[index] = [Failure.of(error, Scope.SERVER)]
                if stream is not None:
                    stream.send(error, final=True)
        return items, places

    def _note_unusual(
        self, done: Results, index: int, request: Request, item: Item, answer: Answer, lent: list[Segment]
    ) -> None:
        if not isinstance(answer, Later):
            done.results[index] = [self.encode(request, answer, lent)]
        if type(answer) is WithParameters:
            done.parameters = (done.parameters or {}) | {request.number: answer.parameters}
        if isinstance(item.stream, ResponseStream):
            item.stream.after_execute(answer)
        if answer is Later.RESCHEDULED:
            done.rescheduled += (index,)

    def _encode_group(self, group: Request, answers: Sequence[Any], lent: list[Segment]) -> list[Result]:
        tensors = request_groups.join_answers(group.outputs, answers)
        return [self.encode(group, answer, lent) for answer in answers] if tensors is None else [tensors]

    def _failed(self, items: list[Item], error: Exception) -> Results:
        if isinstance(error, InferError):
            error = BatchError(error.code, error.message)
        else:
            error = BatchError(Code.INTERNAL, describe_exception(error, self.spec))
        for item in items:
            if item.stream is not None and not item.stream.closed:
                item.stream.send(error, final=True)
        return Results([], failure=Failure.of(error))


def _map_inputs(requests: list[Request], fds: list[int]) -> Sequence[int]:
    """Give a list that each descriptor's index joins once nothing reads its memory."""
    released: list[int] = []

    def on_end(index: int, unread: bool) -> None:
        if unread:
            released.append(index)

    segments = [Segment.received(fd, partial(on_end, index)) for index, fd in enumerate(fds)]
    for request in requests:
        resolve_references(request.inputs, segments)
    return released

"""The worker's end of the channel to one instance, which runs one batch at a time."""

import asyncio
import contextlib
import itertools
import json
import logging
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, cast

import msgspec

from inferbus.bus.base import Delivery
from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import Pins, Request
from inferbus.protocol.segments import Segment
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError, LoadError
from inferbus.transfer.pool import SHARE_FROM_BYTES, Pool
from inferbus_workers.devices.scheduler import DeviceUse
from inferbus_workers.executor.plan import ProcessPlan
from inferbus_workers.instance import frames
from inferbus_workers.instance.frames import Failure, Respond, Results, Scope
from inferbus_workers.parameters.safety import runs_at_most_once

log = logging.getLogger(__name__)

OnDone = Callable[[Results, bool], None]  # and whether the process died


class RanOutOfMemory(LoadError):
    def __init__(self, problem: str, gpu: int | None) -> None:
        super().__init__(problem)
        self.gpu = gpu


class OpenRequest(Protocol):
    delivery: Delivery
    payload: Request
    arrived_ns: int
    calls: dict[int, Callable[[], None]] | None  # for each call that is made for it: what to do if it is cancelled
    called: Pins | None  # what those calls have shown


class InstanceHandle(asyncio.Protocol):
    def __init__(
        self,
        plan: ProcessPlan,
        device: DeviceUse,
        memory: Pool,
        on_question: Callable[["InstanceHandle", frames.Question], None],
        fd_socket: socket.socket,
        on_fatal: Callable[[str], None],
        on_lost: Callable[[], None],
    ) -> None:
        self.model = plan.spec.name
        self.gpu = plan.device.index if plan.device else None  # as the worker counts them
        self.device = device
        self.calls_models = self.runs_once = False  # known to a process's first instance, which makes its calls
        self.requests: dict[int, OpenRequest] = {}  # those that run or stream, by number
        self._streams: dict[int, Callable[[Respond], None]] = {}  # until each has had its final response
        self._at_end: dict[object, Callable[[], None]] = {}  # undoes what the instance has asked for
        self._grants: dict[int, Callable[[int], None]] = {}  # for the streams that the instance reads
        self._active_at = 0.0
        self._stalls = 0
        self._told_crowded = False
        self._memory = memory
        self._on_question = on_question
        self._leases = itertools.count()
        self._fd_socket = fd_socket
        self._on_fatal = on_fatal
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._answer: asyncio.Future[Any] | None = None
        self._inputs: list[Segment] = []  # held until the instance has done with them
        self._on_done: OnDone | None = None

    @property
    def is_streaming(self) -> bool:
        return bool(self._streams)

    async def load(self, argument: object) -> Any:
        """Take one step of loading. Raises `LoadError`."""
        self._answer = self._loop.create_future()
        self.send(frames.Load(json.dumps(argument)))
        return json.loads(await self._answer)

    async def start(self, config: dict[str, Any]) -> None:
        """The last step of loading."""
        self.runs_once = runs_at_most_once(config)
        await self.load(config)

    def track(self, batch: Iterable[OpenRequest]) -> None:
        for each in batch:
            self.requests[each.payload.number] = each

    def forget_all(self) -> None:
        """For a model without streams, when its batch has ended."""
        self.requests.clear()

    def open_stream(self, number: int, respond: Callable[[Respond], None]) -> None:
        self._streams[number] = respond

    def forget(self, number: int) -> None:
        self.requests.pop(number, None)
        if self._streams:
            self._streams.pop(number, None)

    def open_call(self, number: int, cancel: Callable[[], None], grant: Callable[[int], None] | None) -> None:
        """Of another model. It is cancelled if this instance abandons it, or ends."""
        self._at_end[number] = cancel
        if grant is not None:
            self._grants[number] = grant

    def close_call(self, number: int) -> None:
        self._at_end.pop(number, None)
        self._grants.pop(number, None)

    def abandon_call(self, number: int) -> None:
        if cancel := self._at_end.pop(number, None):
            cancel()

    def undo_at_end(self, what: str, undo: Callable[[], None]) -> None:
        self._at_end[what] = undo

    def execute(self, requests: list[Request], on_done: OnDone) -> None:
        """The batch must have been started on `device`."""
        self._on_done, self._active_at, self._told_crowded = on_done, time.monotonic(), False
        try:
            sent = requests.copy()
            for index, request in enumerate(requests):
                for tensor in request.inputs:
                    if len(tensor.data) >= SHARE_FROM_BYTES:
                        sent[index] = self._shared(request)
                        break
            self.send(frames.Execute(sent), self._inputs)
        except Exception as error:  # whatever it is, the batch must not wait for an answer that cannot come
            known = error if isinstance(error, InferError) else InferError(Code.INTERNAL, f"cannot send: {error!r}")
            self._loop.call_soon(self._finish, Results([], failure=Failure.of(known, Scope.SERVER)), False)

    def silent_s(self) -> float:
        """How long the running batch has gone without a sign of progress."""
        return time.monotonic() - self._active_at if self._on_done and not self._stalls else 0

    def say_crowded(self) -> None:
        if self._on_done is not None and not self._told_crowded:
            self._told_crowded = True
            self.send(frames.Crowded())

    def give(self, answer: frames.Answer) -> None:
        """Send an answer whose memory the model may keep for ever, and so never releases."""
        segments: list[Segment] = []
        with contextlib.suppress(InferError):  # with no memory to share, they go by value
            answer.outputs = [frames.by_reference(tensor, self._memory, None, segments) for tensor in answer.outputs]
        self.send(answer, segments)

    def send(self, frame: frames.Frame, segments: Sequence[Segment] = ()) -> None:
        if self._transport is not None and not self._transport.is_closing():
            try:
                self._transport.write(frames.pack_frame(frame, segments, self._fd_socket))
            except OSError as error:
                self._break(error)

    def end(self, reason: str) -> None:
        """The process has gone; fail whatever was waiting for it."""
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.abort()
        self._fd_socket.close()
        if self._answer is not None and not self._answer.done():
            self._answer.set_exception(LoadError(reason))
        self._finish(Results([], failure=Failure(Code.INTERNAL, reason, Scope.SERVER)), crashed=True)
        while self._streams:
            number, respond = self._streams.popitem()
            respond(Respond(number, Failure(Code.INTERNAL, reason, Scope.SERVER), final=True))
        while self._at_end:
            self._at_end.popitem()[1]()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost()

    def data_received(self, data: bytes) -> None:
        try:
            for frame, fds in frames.split_frames(self._buffer, data, self._fd_socket):
                self._receive(frame, self._segments(fds) if fds else ())
        except OSError as error:
            self._break(error)

    def _shared(self, request: Request) -> Request:
        tenant = tenant_in(request.parameters)
        inputs = [frames.by_reference(tensor, self._memory, tenant, self._inputs) for tensor in request.inputs]
        return msgspec.structs.replace(request, inputs=inputs)

    def _segments(self, fds: list[int]) -> list[Segment]:
        return [Segment.received(fd, partial(self._release, next(self._leases))) for fd in fds]

    def _receive(self, frame: frames.Frame, segments: Sequence[Segment]) -> None:
        if isinstance(frame, Results):
            for index in frame.released:
                self._inputs[index].readers.release()
            if segments:
                for result in itertools.chain(*frame.results):
                    _resolve(result, segments)
            if frame.failure is None:
                spent = frame.compute
                self.device.succeeded((spent.input_ns + spent.infer_ns + spent.output_ns) / 1e9)
            self._finish(frame, crashed=False)
        elif isinstance(frame, Respond):
            self._active_at = time.monotonic()
            _resolve(frame.result, segments)
            self._leave_device()  # a stream may last for minutes, and would hold the others back that long
            if respond := self._streams.pop(frame.number, None) if frame.final else self._streams.get(frame.number):
                respond(frame)
        elif isinstance(frame, frames.Stalled):
            self._stalls, self._active_at = self._stalls + (1 if frame.waits else -1), time.monotonic()
        elif isinstance(frame, frames.Credit):
            self._grants.get(frame.number, lambda _: None)(frame.taken)
        elif isinstance(frame, frames.Question):
            if isinstance(frame, frames.Infer):
                self.calls_models = True
                _resolve(frame.request.inputs, segments)
                self._leave_device()
            self._on_question(self, frame)
        elif isinstance(frame, frames.Fatal):
            self._on_fatal(f"was ended after a fatal CUDA error ({frame.reason})")
        elif isinstance(frame, frames.Loaded) and self._answer is not None and not self._answer.done():
            if frame.out_of_memory:
                self._answer.set_exception(RanOutOfMemory(frame.problem, self.gpu))
            elif frame.problem:
                self._answer.set_exception(LoadError(frame.problem))
            else:
                self.calls_models |= frame.calls_models
                self._answer.set_result(frame.json)

    def _finish(self, results: Results, crashed: bool) -> None:
        on_done, self._on_done, self._inputs = self._on_done, None, []
        if on_done is not None:
            self._leave_device()
            on_done(results, crashed)

    def _leave_device(self) -> None:
        self.device.leave()
        if self.device.scheduler.held:  # not at once, since this model may have another batch
            self._loop.call_soon(self.device.scheduler.retry_held)

    def _release(self, number: int, unread: bool) -> None:
        with contextlib.suppress(RuntimeError):  # a lease may end at any moment, even after the loop has closed
            self._loop.call_soon_threadsafe(self.send, frames.Release(number, unread))

    def _break(self, error: OSError) -> None:
        log.error("the channel to a model's process failed: %s", error)
        if self._transport is not None:
            self._transport.abort()


def _resolve(result: list[Tensor] | Failure | None, segments: Sequence[Segment]) -> None:
    if isinstance(result, list):
        frames.resolve_references(result, segments)

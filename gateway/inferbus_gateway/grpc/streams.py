"""ModelStreamInfer: any number of requests and responses on one call."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.protos import Message, service_pb2
from inferbus.protocol.tensors import Buffer
from inferbus.system.errors import Code, InferError, invalid
from inferbus.system.tasks import spawn
from inferbus_gateway.access.identity import ANYONE, INFER, Identity, as_infer_error
from inferbus_gateway.access.tenancy import Handle
from inferbus_gateway.core.context import HOLD_AT_BYTES, MAX_UNSENT_BYTES, Context, forward_headers
from inferbus_gateway.core.descriptions import is_decoupled
from inferbus_gateway.core.io_options import IoOptions
from inferbus_gateway.core.large_bodies import Body
from inferbus_gateway.core.service import Service
from inferbus_gateway.grpc.codec import fill_response, read_quickly, read_slowly
from inferbus_gateway.grpc.fields import INFER_RESPONSE, field_head
from inferbus_gateway.grpc.frames import Headers
from inferbus_gateway.grpc.messages import PREFIX_BYTES, MessageReader
from inferbus_gateway.grpc.protocol import (
    RESPONSE_HEADERS,
    BaseCall,
    framed,
    framed_parts,
    is_one_small_message,
    status_trailers,
)
from inferbus_gateway.grpc.session import Stream

_STEP_S = 0.01  # of reading one stream's requests, before others have a turn


class _StreamRequest:
    """One request on the stream."""

    __slots__ = ("call", "id", "model", "ordered", "wants_empty_final", "withheld")

    def __init__(self) -> None:
        self.model = self.id = ""
        self.ordered, self.wants_empty_final = True, False
        self.call: Handle | None = None
        self.withheld: Sequence[Buffer] = ()


class InferStream(BaseCall):
    """As in Triton, ordinary models answer in the order of the requests, and decoupled ones as they please."""

    def __init__(
        self, context: Context, service: Service, stream: Stream, headers: Headers, identity: Identity
    ) -> None:
        super().__init__(context, stream, headers)
        self.identity = identity
        self._service = service
        self._reader = MessageReader(context, self)
        self._reading: asyncio.Task[None] | None = None  # what later messages wait for, so that they keep their order
        self._open: set[_StreamRequest] = set()
        self._in_order: deque[_StreamRequest] = deque()
        self._held: set[Handle] = set()
        self._withheld_bytes = 0
        self._asking = True
        self._ends_at_error = headers.get(b"triton_grpc_error", b"").lower() == b"true"
        stream.session.begin(stream, RESPONSE_HEADERS)

    def data_received(self, data: bytes) -> None:
        is_next = self._reading is None and not self._reader.unfinished_bytes
        if is_next and is_one_small_message(data, self._context.limits.request_bytes):
            self._ask(data[0] != 0, data[PREFIX_BYTES:])
            return
        try:
            self._reader.feed(data)
        except InferError as error:
            self._end(error)
            return
        if self._reading is None:
            self._read_messages()

    def request_ended(self) -> None:
        self._asking = False
        if unfinished := self._reader.unfinished_bytes:
            self._end(invalid(f"the stream ends with {unfinished} bytes that are not a whole message"))
        elif self._is_idle():
            self._end(None)

    def is_mid_request(self) -> bool:
        return self._reader.unfinished_bytes > 0

    def drained(self) -> None:
        while self._held:
            self._held.pop().hold(False)

    def closing(self) -> None:
        if self._is_idle():
            self._end(InferError(Code.UNAVAILABLE, "this server is closing the connection; open a new stream"))

    def abandoned(self) -> None:
        self._reader.clear()
        if self._reading is not None:
            self._reading.cancel()
        self._in_order.clear()
        pendings, self._open = self._open, set()
        for pending in pendings:
            if pending.call is not None:
                pending.call.cancel()

    def _is_idle(self) -> bool:
        return not (self._open or self._reader.whole)

    def _read_messages(self) -> None:
        self._reading, whole = None, self._reader.whole
        stop_at = time.monotonic() + _STEP_S if len(whole) > 1 else None
        while whole and self._reading is None:
            self._ask(*self._reader.take())
            if stop_at and whole and self._reading is None and time.monotonic() > stop_at:
                self._reading = spawn(self._read_later())

    async def _read_later(self) -> None:
        self._read_messages()

    def _ask(self, compressed: bool, body: Body) -> None:
        try:
            self._context.grpc_guard.admit(self, self.headers, INFER)  # a stream may outlast its key
        except InferError as error:
            self._end(error)
            return
        self._open.add(pending := _StreamRequest())
        try:
            if decoded := read_quickly(self, compressed, body, partial(self._note_names, pending)):
                self._submit(pending, *decoded)
            else:
                self._reading = spawn(self._ask_slowly(pending, compressed, body))
        except Exception as error:
            self._refuse(pending, error)

    async def _ask_slowly(self, pending: _StreamRequest, compressed: bool, body: Body) -> None:
        try:
            on_named = partial(self._note_names, pending)
            self._submit(pending, *await read_slowly(self._context, self._service, self, compressed, body, on_named))
        except Exception as error:
            self._refuse(pending, error)
        self._read_messages()

    def _note_names(self, pending: _StreamRequest, _call: BaseCall, message: Message) -> None:
        pending.model, pending.id = message.model_name, message.id
        if self.identity is not ANYONE:
            self._service.tenancy.screen_message(self.identity, pending.model)

    def _refuse(self, pending: _StreamRequest, error: Exception) -> None:
        if pending.ordered:
            self._in_order.append(pending)
        self._receive(pending, Reply.failure(as_infer_error(self.identity.shown(error))))

    def _submit(self, pending: _StreamRequest, request: Request, io_options: IoOptions) -> None:
        request.streamed = is_decoupled(self._service.descriptions.config_for(request))
        pending.ordered = not request.streamed
        pending.wants_empty_final = bool((request.parameters or {}).get("triton_enable_empty_final_response"))
        if self._context.grpc_forwards:
            forward_headers(self._context.grpc_forwards, self.headers, request, self)
        pending.call = self._service.infer(request, io_options, self, partial(self._receive, pending))
        if pending.ordered:
            self._in_order.append(pending)

    def _receive(self, pending: _StreamRequest, reply: Reply) -> None:
        if pending not in self._open:
            return
        if reply.error is not None and self._ends_at_error:
            self._end(reply.error)
            return
        session, stream = self._stream.session, self._stream
        if stream.queued_bytes + self._withheld_bytes > MAX_UNSENT_BYTES:
            problem = (
                f"over {MAX_UNSENT_BYTES} bytes of responses wait on this stream; read faster, or send less at once"
            )
            self._end(InferError(Code.RESOURCE_EXHAUSTED, problem))
            return
        if error := self._too_much_unsent(stream.queued_bytes):
            self._end(error)
            return
        if pending.ordered:
            pending.withheld = _encode(pending, reply)
            for part in pending.withheld:
                self._withheld_bytes += len(part)
            while self._in_order and (message := self._in_order[0].withheld):
                self._in_order.popleft()
                for part in message:
                    self._withheld_bytes -= len(part)
                    session.push(stream, part)
        elif not reply.bare or (reply.final and pending.wants_empty_final):
            for part in _encode(pending, reply):
                session.push(stream, part)
            if pending.call is not None and stream.queued_bytes + len(stream.unsent) > HOLD_AT_BYTES:
                self._held.add(pending.call)
                pending.call.hold(True)
        if reply.final:
            self._open.discard(pending)
            if pending.call is not None:  # its inputs no longer count towards any limit, so they must go
                self._held.discard(pending.call)
                pending.call = None
            if not self._asking and self._is_idle():
                self._end(None)

    def _end(self, error: InferError | None) -> None:
        self.abandoned()
        self._stream.session.finish(self._stream, status_trailers(error))


def _encode(pending: _StreamRequest, reply: Reply) -> Sequence[Buffer]:
    message, following = service_pb2.ModelStreamInferResponse(), []
    try:
        if reply.error is not None:
            raise reply.error
        following = fill_response(message.infer_response, pending.model, pending.id, reply)
    except Exception as error:
        message.Clear()
        message.error_message = as_infer_error(error).message or "the model failed, and gave no reason"
        message.infer_response.id = pending.id
        error.__traceback__ = None
    message.infer_response.parameters["triton_final_response"].bool_param = reply.final
    if not following:
        return (framed(message.SerializeToString()),)
    response = [message.infer_response.SerializeToString(), *following]
    return framed_parts([field_head(INFER_RESPONSE, sum(map(len, response))), *response])

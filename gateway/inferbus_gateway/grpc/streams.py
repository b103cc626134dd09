"""ModelStreamInfer: any number of requests and responses on one call."""

from collections import deque
from functools import partial

from inferbus.errors import Code, InferError, invalid
from inferbus.messages import Reply, Request
from inferbus.protos import service_pb2
from inferbus.tensors import Buffer
from inferbus_gateway.access.identity import ANYONE, INFER
from inferbus_gateway.access.tenancy import Handle
from inferbus_gateway.compression import too_large
from inferbus_gateway.context import HOLD_AT_BYTES, MAX_UNSENT_BYTES, Context, as_infer_error, forward_headers
from inferbus_gateway.descriptions import is_decoupled
from inferbus_gateway.grpc.codec import decode_request, fill_response, parse_message
from inferbus_gateway.grpc.frames import Headers
from inferbus_gateway.grpc.protocol import PREFIX_BYTES, RESPONSE_HEADERS, BaseCall, framed, status_trailers
from inferbus_gateway.grpc.transport import Stream
from inferbus_gateway.service import Service


class _Turn:
    """One request on the stream."""

    __slots__ = ("call", "id", "model", "ordered", "wants_empty_final", "withheld")

    def __init__(self) -> None:
        self.model = self.id = ""
        self.ordered, self.wants_empty_final = True, False
        self.call: Handle | None = None
        self.withheld = b""


class InferStream(BaseCall):
    """As in Triton, ordinary models answer in the order of the requests, and decoupled ones as they please."""

    def __init__(self, context: Context, service: Service, stream: Stream, headers: Headers) -> None:
        super().__init__(context, stream, headers)
        self._service = service
        self._unread = bytearray()
        self._open: set[_Turn] = set()
        self._in_order: deque[_Turn] = deque()
        self._held: set[Handle] = set()
        self._withheld_bytes = 0
        self._asking = True
        self._ends_at_error = headers.get(b"triton_grpc_error", b"").lower() == b"true"
        stream.connection.begin(stream, RESPONSE_HEADERS)

    def data_received(self, data: bytes) -> None:
        unread, connection, limit = self._unread, self._stream.connection, self._context.limits.request_bytes
        unread += data
        connection.buffered_bytes += len(data)
        while len(unread) >= PREFIX_BYTES:
            end = PREFIX_BYTES + int.from_bytes(unread[1:PREFIX_BYTES])
            if end - PREFIX_BYTES > limit:
                self._end(too_large(f"{end - PREFIX_BYTES} bytes", limit))
            elif len(unread) >= end:
                message = unread[:end]
                del unread[:end]
                connection.buffered_bytes -= end
                self._ask(memoryview(message))
                continue
            elif error := self._context.lack_of_room(connection):
                self._end(error)
            break

    def request_ended(self) -> None:
        self._asking = False
        if self._unread:
            self._end(invalid(f"the stream ends with {len(self._unread)} bytes that are not a whole message"))
        elif not self._open:
            self._end(None)

    def drained(self) -> None:
        while self._held:
            self._held.pop().hold(False)

    def closing(self) -> None:
        if not self._open:
            self._end(InferError(Code.UNAVAILABLE, "this server is closing the connection; open a new stream"))

    def abandoned(self) -> None:
        self._stream.connection.buffered_bytes -= len(self._unread)
        self._unread.clear()
        self._in_order.clear()
        turns, self._open = self._open, set()
        for turn in turns:
            if turn.call is not None:
                turn.call.cancel()

    def _ask(self, framed_message: Buffer) -> None:
        try:
            self._context.grpc_guard.admit(self, self.headers, INFER)  # a stream may outlast its key
        except InferError as error:
            self._end(error)
            return
        self._open.add(turn := _Turn())
        refusal = None
        try:
            message = parse_message(service_pb2.ModelInferRequest, self._unframed(framed_message))
            turn.model, turn.id = message.model_name, message.id
            if self.identity is not ANYONE:
                self._service.tenancy.screen_message(self.identity, turn.model)
            request, wishes = decode_request(message, self.timeout_s)
            self._prepare(turn, request)
            turn.call = self._service.infer(request, wishes, self, partial(self._receive, turn))
        except Exception as error:
            refusal = Reply.failure(as_infer_error(self.identity.shown(error)))
        if turn.ordered:
            self._in_order.append(turn)
        if refusal is not None:
            self._receive(turn, refusal)

    def _prepare(self, turn: _Turn, request: Request) -> None:
        request.streamed = is_decoupled(self._service.config_for(request))
        turn.ordered = not request.streamed
        turn.wants_empty_final = bool((request.parameters or {}).get("triton_enable_empty_final_response"))
        if self._context.grpc_forwards:
            forward_headers(self._context.grpc_forwards, self.headers, request, self)

    def _receive(self, turn: _Turn, reply: Reply) -> None:
        if turn not in self._open:
            return
        if reply.error is not None and self._ends_at_error:
            self._end(reply.error)
            return
        connection, stream = self._stream.connection, self._stream
        if stream.backlog_bytes + self._withheld_bytes > MAX_UNSENT_BYTES:
            problem = (
                f"over {MAX_UNSENT_BYTES} bytes of responses wait on this stream; read faster, or send less at once"
            )
            self._end(InferError(Code.RESOURCE_EXHAUSTED, problem))
            return
        if error := self._too_much_unsent(stream.backlog_bytes):
            self._end(error)
            return
        if turn.ordered:
            turn.withheld = _encode(turn, reply)
            self._withheld_bytes += len(turn.withheld)
            while self._in_order and (message := self._in_order[0].withheld):
                self._in_order.popleft()
                self._withheld_bytes -= len(message)
                connection.push(stream, message)
        elif not reply.bare or (reply.final and turn.wants_empty_final):
            connection.push(stream, _encode(turn, reply))
            if turn.call is not None and stream.backlog_bytes + len(stream.unsent) > HOLD_AT_BYTES:
                self._held.add(turn.call)
                turn.call.hold(True)
        if reply.final:
            self._open.discard(turn)
            if turn.call is not None:  # its inputs no longer count towards any limit, so they must go
                self._held.discard(turn.call)
                turn.call = None
            if not (self._open or self._asking):
                self._end(None)

    def _end(self, error: InferError | None) -> None:
        self.abandoned()
        self._stream.connection.finish(self._stream, status_trailers(error))


def _encode(turn: _Turn, reply: Reply) -> bytes:
    message = service_pb2.ModelStreamInferResponse()
    try:
        if reply.error is not None:
            raise reply.error
        fill_response(message.infer_response, turn.model, turn.id, reply)
    except Exception as error:
        message.Clear()
        message.error_message = as_infer_error(error).message or "the model failed, and gave no reason"
        message.infer_response.id = turn.id
        error.__traceback__ = None
    message.infer_response.parameters["triton_final_response"].bool_param = reply.final
    return framed(message.SerializeToString())

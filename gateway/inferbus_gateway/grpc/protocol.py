"""One gRPC call on an HTTP/2 stream: its message framing, deadline and status."""

import math
import re
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import quote_from_bytes

from inferbus.errors import Code, InferError, OverLimitError, invalid, quoted
from inferbus.messages import MAX_TIMEOUT_S
from inferbus.tensors import Buffer
from inferbus_gateway.access.identity import NOBODY
from inferbus_gateway.compression import inflate, too_large
from inferbus_gateway.context import MAX_UNSENT_BYTES, Context, as_infer_error
from inferbus_gateway.grpc.frames import Headers, encode_headers, encode_quickly
from inferbus_gateway.grpc.transport import Stream
from inferbus_gateway.trust import require_trust

MAX_STATUS_CHARS = 6000  # clients refuse metadata past 8 kB

Method = Callable[["GrpcCall", Buffer], None]

PREFIX_BYTES = 5
_WORTH_COUNTING_BYTES = 64 * 1024
_HEADERS = [(":status", "200"), ("content-type", "application/grpc"), ("grpc-accept-encoding", "identity,deflate,gzip")]
RESPONSE_HEADERS = encode_headers(_HEADERS)
_ENCODED_OK = encode_headers([("grpc-status", "0")])
_TIMEOUT_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")


class BaseCall:
    __slots__ = ("_context", "_stream", "headers", "identity")

    def __init__(self, context: Context, stream: Stream, headers: Headers) -> None:
        self._context = context
        self._stream = stream
        self.headers = headers
        self.identity = NOBODY

    @property
    def host(self) -> str:
        return self._stream.connection.peer_host

    @property
    def timeout_s(self) -> float:
        header = self.headers.get(b"grpc-timeout")
        return self._context.limits.timeout_s if header is None else _parse_timeout(header)

    def require_trust(self, action: str) -> None:
        require_trust(action, self.host, self.headers, self._context.trusted_peers)

    def _too_much_unsent(self, more_bytes: int) -> InferError | None:
        if more_bytes < _WORTH_COUNTING_BYTES or self._stream.connection.unsent_bytes() <= MAX_UNSENT_BYTES:
            return None
        problem = f"over {MAX_UNSENT_BYTES} bytes of responses wait on this connection"
        return InferError(Code.RESOURCE_EXHAUSTED, f"{problem}; read faster, or send less at once")

    def _unframed(self, body: Buffer) -> Buffer:
        message = memoryview(body)[PREFIX_BYTES:]
        if not body[0]:
            return message
        encoding = self.headers.get(b"grpc-encoding", b"identity").decode("latin-1")
        return inflate(message, encoding, self._context.limits.inflated_bytes)


class GrpcCall(BaseCall):
    """One request and one response."""

    __slots__ = ("_buffered", "_method", "_parts", "on_abandon")

    def __init__(self, context: Context, method: Method | None, stream: Stream, headers: Headers) -> None:
        super().__init__(context, stream, headers)
        self.on_abandon: Callable[[], object] | None = None
        self._method = method
        self._parts: list[bytes] = []
        self._buffered = 0

    def respond(self, message: bytes) -> None:
        if error := self._too_much_unsent(len(message)):
            self.fail(error)
            return
        self.on_abandon = None
        self._stream.connection.answer(self._stream, RESPONSE_HEADERS, framed(message), _ENCODED_OK)

    def fail(self, error: Exception) -> None:
        self.on_abandon = None
        self._take_parts()
        block = RESPONSE_HEADERS + status_trailers(as_infer_error(self.identity.shown(error)))
        self._stream.connection.answer(self._stream, block, b"", b"")

    def data_received(self, data: bytes) -> None:
        connection, limit = self._stream.connection, self._context.limits.request_bytes
        self._parts.append(data)
        self._buffered += len(data)
        connection.buffered_bytes += len(data)
        size = max(self._buffered - PREFIX_BYTES, int.from_bytes(self._parts[0][1:PREFIX_BYTES]))
        if self._method is None:  # a streaming caller would wait for ever
            self.request_ended()
        elif size > limit:
            self.fail(too_large(f"{size} bytes", limit))
        elif error := self._context.lack_of_room(connection):
            self.fail(error)

    def request_ended(self) -> None:
        try:
            if self._method is None:
                name = quoted(self.headers.get(b":path", b"").decode("latin-1"))
                raise InferError(Code.UNIMPLEMENTED, f"this server has no method {name}")
            body = b"".join(self._take_parts())
            if len(body) != PREFIX_BYTES + int.from_bytes(body[1:PREFIX_BYTES]):
                raise invalid(f"the call carries {len(body)} bytes that are not one gRPC message")
            self._method(self, self._unframed(body))
        except Exception as error:
            self.fail(error)

    def drained(self) -> None:
        """It has only the one response."""

    def closing(self) -> None:
        """Its answer is on the way."""

    def abandoned(self) -> None:
        self._take_parts()
        on_abandon, self.on_abandon = self.on_abandon, None
        if on_abandon is not None:
            on_abandon()

    def _take_parts(self) -> list[bytes]:
        self._stream.connection.buffered_bytes -= self._buffered
        parts, self._parts, self._buffered = self._parts, [], 0
        return parts


def framed(message: bytes) -> bytes:
    return b"".join((b"\0", len(message).to_bytes(4), message))


def status_trailers(error: InferError | None) -> bytes:
    if error is None:
        return _ENCODED_OK
    message = re.sub(r"%.?$", "", quote_from_bytes(error.message.encode(), _UNESCAPED)[:MAX_STATUS_CHARS]).strip()
    trailers = [("grpc-status", str(error.code.value)), ("grpc-message", message)]
    if isinstance(error, OverLimitError):  # a channel with a retry policy obeys it
        trailers.append(("grpc-retry-pushback-ms", str(math.ceil(error.retry_after_s * 1000))))
    return encode_quickly(trailers)


@lru_cache(256)
def _parse_timeout(header: bytes) -> float:
    digits, unit = header[:-1], header[-1:]
    if not (digits.isdigit() and len(digits) < 20 and unit in _TIMEOUT_UNITS_S):
        raise invalid(f"grpc-timeout is {quoted(header.decode('latin-1'))}; expected digits and a unit, as in 100m")
    return min(int(digits) * _TIMEOUT_UNITS_S[unit], MAX_TIMEOUT_S)

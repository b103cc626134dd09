"""One unary gRPC call on an HTTP/2 stream: its message framing, deadline and status."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from urllib.parse import quote_from_bytes

from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.messages import MAX_TIMEOUT_S
from inferbus.tensors import Buffer
from inferbus_gateway.compression import inflate, too_large
from inferbus_gateway.context import Context, as_infer_error
from inferbus_gateway.grpc.frames import Headers, encode_headers
from inferbus_gateway.grpc.transport import Stream

MAX_STATUS_CHARS = 6000  # clients refuse metadata past 8 kB

Method = Callable[["GrpcCall", Buffer], None]

_PREFIX_BYTES = 5
_HEADERS = [(":status", "200"), ("content-type", "application/grpc"), ("grpc-accept-encoding", "identity,deflate,gzip")]
_ENCODED_HEADERS = encode_headers(_HEADERS)
_ENCODED_OK = encode_headers([("grpc-status", "0")])
_TIMEOUT_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")


class GrpcCall:
    __slots__ = ("_buffered", "_context", "_headers", "_methods", "_parts", "_stream", "on_abandon")

    def __init__(self, context: Context, methods: Mapping[bytes, Method], stream: Stream, headers: Headers) -> None:
        self.on_abandon: Callable[[], object] | None = None
        self._context = context
        self._methods = methods
        self._stream = stream
        self._headers = headers
        self._parts: list[bytes] = []
        self._buffered = 0

    @property
    def timeout_s(self) -> float:
        header = self._headers.get(b"grpc-timeout")
        return self._context.timeout_s if header is None else _parse_timeout(header)

    def respond(self, message: bytes) -> None:
        self.on_abandon = None
        body = b"".join((b"\0", len(message).to_bytes(4), message))
        self._stream.connection.answer(self._stream, _ENCODED_HEADERS, body, _ENCODED_OK)

    def fail(self, error: Exception) -> None:
        self.on_abandon = None
        self._take_parts()
        error = as_infer_error(error)
        message = re.sub(r"%.?$", "", quote_from_bytes(error.message.encode(), _UNESCAPED)[:MAX_STATUS_CHARS]).strip()
        block = encode_headers([*_HEADERS, ("grpc-status", str(error.code.value)), ("grpc-message", message)])
        self._stream.connection.answer(self._stream, block, b"", b"")

    def data_received(self, data: bytes) -> None:
        connection, limit = self._stream.connection, self._context.max_request_bytes
        self._parts.append(data)
        self._buffered += len(data)
        connection.buffered_bytes += len(data)
        size = max(self._buffered - _PREFIX_BYTES, int.from_bytes(self._parts[0][1:_PREFIX_BYTES]))
        if self._headers.get(b":path") not in self._methods:  # a streaming caller would wait for ever
            self.request_ended()
        elif size > limit:
            self.fail(too_large(f"{size} bytes", limit))
        elif connection.buffered_bytes > 2 * limit:
            self.fail(InferError(Code.UNAVAILABLE, f"this connection has over {2 * limit} bytes on their way; retry"))

    def request_ended(self) -> None:
        try:
            path = self._headers.get(b":path", b"")
            if (method := self._methods.get(path)) is None:
                name = quoted(path.decode("latin-1"))
                raise InferError(Code.UNIMPLEMENTED, f"the method {name} is not supported in this release")
            method(self, self._read_message())
        except Exception as error:
            self.fail(error)

    def abandoned(self) -> None:
        self._take_parts()
        on_abandon, self.on_abandon = self.on_abandon, None
        if on_abandon is not None:
            on_abandon()

    def _take_parts(self) -> list[bytes]:
        self._stream.connection.buffered_bytes -= self._buffered
        parts, self._parts, self._buffered = self._parts, [], 0
        return parts

    def _read_message(self) -> Buffer:
        body = b"".join(self._take_parts())
        if len(body) != _PREFIX_BYTES + int.from_bytes(body[1:_PREFIX_BYTES]):
            raise invalid(f"the call carries {len(body)} bytes that are not one gRPC message")
        message = memoryview(body)[_PREFIX_BYTES:]
        if not body[0]:
            return message
        encoding = self._headers.get(b"grpc-encoding", b"identity").decode("latin-1")
        return inflate(message, encoding, self._context.max_request_bytes)


@lru_cache(256)
def _parse_timeout(header: bytes) -> float:
    digits, unit = header[:-1], header[-1:]
    if not (digits.isdigit() and len(digits) < 20 and unit in _TIMEOUT_UNITS_S):
        raise invalid(f"grpc-timeout is {quoted(header.decode('latin-1'))}; expected digits and a unit, as in 100m")
    return min(int(digits) * _TIMEOUT_UNITS_S[unit], MAX_TIMEOUT_S)

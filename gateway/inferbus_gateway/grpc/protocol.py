"""One gRPC call on an HTTP/2 stream: its message framing, deadline and status."""

import math
import re
from collections.abc import Callable, Coroutine
from functools import lru_cache
from typing import Any, ClassVar
from urllib.parse import quote_from_bytes

from inferbus.protocol.messages import MAX_TIMEOUT_S
from inferbus.protocol.segments import view_of
from inferbus.protocol.tensors import Buffer
from inferbus.system.errors import Code, InferError, OverLimitError, invalid, quoted
from inferbus_gateway.access.identity import NOBODY, as_infer_error, require_trust
from inferbus_gateway.core.compression import inflate_if_small
from inferbus_gateway.core.context import COUNT_FROM_BYTES, MAX_UNSENT_BYTES, QUICK_BYTES, Context
from inferbus_gateway.core.large_bodies import Body, spawn_for
from inferbus_gateway.grpc.frames import Headers, encode_headers, encode_quickly
from inferbus_gateway.grpc.messages import PREFIX_BYTES, MessageReader
from inferbus_gateway.grpc.session import Stream

MAX_STATUS_CHARS = 6000  # clients refuse metadata past 8 kB

Method = Callable[["GrpcCall", bool, Body], None]  # given whether the message is compressed

_WORTH_COUNTING_BYTES = 64 * 1024
_HEADERS = [(":status", "200"), ("content-type", "application/grpc"), ("grpc-accept-encoding", "identity,deflate,gzip")]
RESPONSE_HEADERS = encode_headers(_HEADERS)
_ENCODED_OK = encode_headers([("grpc-status", "0")])
_TIMEOUT_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")


class BaseCall:
    protocol: ClassVar[str] = "GRPC"
    __slots__ = ("_context", "_stream", "headers", "host", "identity")

    def __init__(self, context: Context, stream: Stream, headers: Headers) -> None:
        self._context = context
        self._stream = stream
        self.host = stream.session.peer_host
        self.headers = headers
        self.identity = NOBODY

    @property
    def timeout_s(self) -> float:
        header = self.headers.get(b"grpc-timeout")
        return self._context.limits.timeout_s if header is None else _parse_timeout(header)

    @property
    def encoding(self) -> str:
        """Of the messages that are compressed."""
        return self.headers.get(b"grpc-encoding", b"identity").decode("latin-1")

    def small_message(self, compressed: bool, body: Body) -> Buffer | None:
        """Inflated, unless it is too large to parse at once."""
        if compressed:
            return inflate_if_small(view_of(body), self.encoding, self._context.limits.inflated_bytes, QUICK_BYTES)
        return view_of(body) if len(body) <= QUICK_BYTES else None

    def require_trust(self, action: str) -> None:
        require_trust(action, self.host, self.headers, self._context.trusted_peers)

    def _too_much_unsent(self, more_bytes: int) -> InferError | None:
        if more_bytes < _WORTH_COUNTING_BYTES or self._stream.session.unsent_bytes() <= MAX_UNSENT_BYTES:
            return None
        problem = f"over {MAX_UNSENT_BYTES} bytes of responses wait on this connection"
        return InferError(Code.RESOURCE_EXHAUSTED, f"{problem}; read faster, or send less at once")


class GrpcCall(BaseCall):
    """One request and one response."""

    __slots__ = ("_first", "_method", "_reader", "on_abandon")

    def __init__(self, context: Context, method: Method | None, stream: Stream, headers: Headers) -> None:
        super().__init__(context, stream, headers)
        self.on_abandon: Callable[[], object] | None = None
        self._method = method
        self._first = b""  # if it is the whole message
        self._reader: MessageReader | None = None

    def respond(self, message: bytes) -> None:
        if error := self._too_much_unsent(len(message)):
            self.fail(error)
            return
        self.on_abandon = None
        self._stream.session.answer(self._stream, RESPONSE_HEADERS, framed(message), _ENCODED_OK)

    def respond_in_parts(self, parts: list[Buffer]) -> None:
        if error := self._too_much_unsent(sum(map(len, parts))):
            self.fail(error)
            return
        self.on_abandon = None
        self._stream.session.begin(self._stream, RESPONSE_HEADERS)
        for part in framed_parts(parts):
            self._stream.session.push(self._stream, part)
        self._stream.session.finish(self._stream, _ENCODED_OK)

    def go_on(self, work: Coroutine[Any, Any, None]) -> None:
        """Handle the rest in a task, which ends if the client leaves."""
        self.on_abandon = spawn_for(work, self.fail).cancel

    def fail(self, error: Exception) -> None:
        self.on_abandon = None
        self._forget_input()
        block = RESPONSE_HEADERS + status_trailers(as_infer_error(self.identity.shown(error)))
        self._stream.session.answer(self._stream, block, b"", b"")

    def data_received(self, data: bytes) -> None:
        if self._method is None:  # a streaming caller would wait for ever
            self.request_ended()
        elif (
            self._reader is None and not self._first and is_one_small_message(data, self._context.limits.request_bytes)
        ):
            self._first = data
        else:
            try:
                self._read_more(data)
            except InferError as error:
                self.fail(error)

    def request_ended(self) -> None:
        try:
            if self._method is None:
                name = quoted(self.headers.get(b":path", b"").decode("latin-1"))
                raise InferError(Code.UNIMPLEMENTED, f"this server has no method {name}")
            if first := self._first:
                self._forget_input()
                self._method(self, first[0] != 0, first[PREFIX_BYTES:])
            elif (reader := self._reader) is not None and reader.whole and not reader.unfinished_bytes:
                message = reader.take()
                self._forget_input()
                self._method(self, *message)
            else:
                raise _not_one_message()
        except Exception as error:
            self.fail(error)

    def is_mid_request(self) -> bool:
        return bool(self._first) or self._reader is not None

    def drained(self) -> None:
        """It has only the one response."""

    def closing(self) -> None:
        """Its answer is on the way."""

    def abandoned(self) -> None:
        self._forget_input()
        on_abandon, self.on_abandon = self.on_abandon, None
        if on_abandon is not None:
            on_abandon()

    def _read_more(self, data: bytes) -> None:
        if not data:
            return
        if self._first or (self._reader is not None and self._reader.whole):
            raise _not_one_message()
        if self._reader is None:
            self._reader = MessageReader(self._context, self)
        self._reader.feed(data)
        if len(self._reader.whole) > 1:
            raise _not_one_message()

    def _forget_input(self) -> None:
        self._first = b""
        if self._reader is not None:
            self._reader.clear()
            self._reader = None


def _not_one_message() -> InferError:
    return invalid("the call carries bytes that are not one gRPC message")


def framed(message: bytes) -> bytes:
    return b"".join((b"\0", len(message).to_bytes(4), message))


def framed_parts(parts: list[Buffer]) -> list[Buffer]:
    return [b"\0" + sum(map(len, parts)).to_bytes(4), *filter(len, parts)]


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


def is_one_small_message(data: bytes, limit_bytes: int) -> bool:
    """Most come so, and need no reader."""
    size = int.from_bytes(data[1:PREFIX_BYTES])
    return len(data) == PREFIX_BYTES + size < COUNT_FROM_BYTES and size <= limit_bytes

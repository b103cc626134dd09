"""An HTTP/1.1 server connection on httptools. A large body is read straight into shared memory."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import cast

import httptools
import orjson

from inferbus.errors import Code, InferError, invalid
from inferbus.memory.pool import SHARE_FROM_BYTES
from inferbus.memory.segments import Shared
from inferbus.tensors import Buffer
from inferbus_gateway.compression import too_large
from inferbus_gateway.context import IDLE_S, STALL_S, Context, as_infer_error

MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED = 64
LINGER_S = 5

JSON_LENGTH = b"inference-header-content-length"
JSON_TYPE = b"Content-Type: application/json\r\n"
STATUS_OF = {
    Code.CANCELLED: HTTPStatus.BAD_REQUEST,
    Code.UNKNOWN: HTTPStatus.INTERNAL_SERVER_ERROR,
    Code.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    Code.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
    Code.NOT_FOUND: HTTPStatus.NOT_FOUND,
    Code.ALREADY_EXISTS: HTTPStatus.BAD_REQUEST,
    Code.RESOURCE_EXHAUSTED: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    Code.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
    Code.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    Code.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_ALIGNMENT = 64
_JOIN_BELOW_BYTES = 16 * 1024
_scratch = memoryview(bytearray(64 * 1024))  # every connection parses what it reads before another reads


class Exchange:
    """One request, and the means to answer it once."""

    __slots__ = ("_connection", "body", "headers", "keep_alive", "method", "on_abandon", "refusal", "target")

    def __init__(self, connection: "HttpConnection") -> None:
        self._connection = connection
        self.method = b""
        self.target = b""
        self.headers: dict[bytes, bytes] = {}
        self.body: Buffer | Shared = b""
        self.keep_alive = False
        self.refusal: InferError | None = None
        self.on_abandon: Callable[[], object] | None = None

    def respond(self, status: int, headers: bytes = b"", body: Sequence[Buffer] = ()) -> None:
        self.on_abandon = None
        self._connection.respond(self, status, headers, body)

    def fail(self, error: Exception, status: int | None = None, headers: bytes = b"") -> None:
        error = as_infer_error(error)
        headers += b"Retry-After: 1\r\n" if error.code is Code.UNAVAILABLE else b""
        self.respond(status or STATUS_OF[error.code], JSON_TYPE + headers, [orjson.dumps({"error": error.message})])


class HttpConnection(asyncio.BufferedProtocol):
    def __init__(self, context: Context, handle: Callable[[Exchange], None]) -> None:
        self._context = context
        self._handle = handle
        self._parser = httptools.HttpRequestParser(self)
        self._reading: Exchange | None = None
        self._in_head = True
        self._head_bytes = 0
        self._chunks = bytearray()
        self._unfilled: memoryview | None = None  # the rest of a large body
        self._exchanges: deque[Exchange] = deque()  # read and unanswered; only the first is being handled
        self._handling = False
        self._discarding = False  # nothing more on this connection can be understood
        self._write_paused = self._read_paused = False
        self._unwritten = 0
        self._active_at = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._context.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._context.connections.discard(self)
        abandon = self._exchanges[0].on_abandon if self._exchanges else None
        self._exchanges.clear()
        self._reading = self._unfilled = None
        del self._parser  # it refers back to this connection
        if abandon is not None:
            abandon()

    def close(self) -> None:
        self._transport.close()

    def check_progress(self) -> None:
        now, unwritten = time.monotonic(), self._transport.get_write_buffer_size()
        if unwritten != self._unwritten or self._handling:
            self._unwritten, self._active_at = unwritten, now
        if now - self._active_at > (STALL_S if self._reading or unwritten else IDLE_S):
            self._transport.abort()

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        asyncio.get_running_loop().call_soon(self._handle_next)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled or _scratch

    def buffer_updated(self, nbytes: int) -> None:
        self._active_at = time.monotonic()
        if self._unfilled:
            self._unfilled = self._unfilled[nbytes:]
            if not self._unfilled:  # the parser never saw the body, so it cannot go on
                self._parser = httptools.HttpRequestParser(self)
                self.on_message_complete()
        elif not self._discarding:
            self._parse(_scratch[:nbytes])
        self._handle_next()

    def _parse(self, data: memoryview) -> None:
        self._head_bytes += len(data) if self._in_head else 0
        try:
            self._parser.feed_data(data)
            if self._in_head and self._head_bytes > MAX_HEAD_BYTES:
                raise invalid(f"the request's headers exceed {MAX_HEAD_BYTES} bytes")
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError as error:
            self._refuse(as_infer_error(cast(Exception, error.__context__)))
        except httptools.HttpParserError as error:
            self._refuse(invalid(f"not an HTTP/1.1 request ({error}); gRPC has a port of its own"))
        except InferError as error:
            self._refuse(error)

    def _decline_upgrade(self, rest: memoryview) -> None:
        """Java's client and curl offer HTTP/2 this way. The parser has then skipped the body, so it starts again."""
        exchange = self._exchanges.pop()
        if exchange.headers.pop(b"upgrade", None) is None:
            self._refuse(invalid("this server is not a proxy"))
            return
        exchange.headers.pop(b"expect", None)
        headers = b"".join(b"%s: %s\r\n" % pair for pair in exchange.headers.items())
        self._parser = httptools.HttpRequestParser(self)
        self._parse(memoryview(b"%s %s HTTP/1.1\r\n%s\r\n%s" % (exchange.method, exchange.target, headers, rest)))

    def _refuse(self, error: InferError) -> None:
        exchange = Exchange(self)
        exchange.refusal = error.with_traceback(None)
        self._exchanges.append(exchange)
        self._discarding, self._reading, self._unfilled, self._chunks = True, None, None, bytearray()

    def on_message_begin(self) -> None:
        self._reading = self._head = Exchange(self)

    def on_url(self, part: bytes) -> None:
        self._head.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        exchange, headers = self._head, self._head.headers
        self._in_head, self._head_bytes = False, 0
        exchange.method = self._parser.get_method()
        exchange.keep_alive = self._parser.should_keep_alive()
        length = int(headers.get(b"content-length", 0))
        if length > self._context.max_request_bytes:
            raise too_large(f"{length} bytes", self._context.max_request_bytes)
        if length >= SHARE_FROM_BYTES:
            json_length = headers.get(JSON_LENGTH, b"")
            padding = -int(json_length[-18:]) % _ALIGNMENT if json_length.isdigit() else 0  # aligns the first tensor
            exchange.body = body = self._context.pool.allocate(padding + length).part(padding, length)
            self._unfilled = body.view()
        if b"expect" in headers and not self._exchanges:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        if self._unfilled:
            self._unfilled[: len(part)] = part
            self._unfilled = self._unfilled[len(part) :]
        else:
            self._chunks += part
            if len(self._chunks) > self._context.max_request_bytes:
                raise too_large(f"at least {len(self._chunks)} bytes", self._context.max_request_bytes)

    def on_message_complete(self) -> None:
        exchange = self._head
        if self._chunks:
            exchange.body, self._chunks = memoryview(self._chunks), bytearray()
        self._exchanges.append(exchange)
        self._reading, self._unfilled, self._in_head = None, None, True
        self._discarding = not exchange.keep_alive

    def _handle_next(self) -> None:
        if self._exchanges and not (self._handling or self._write_paused or self._transport.is_closing()):
            self._handling = True
            exchange = self._exchanges[0]
            try:
                if exchange.refusal is not None:
                    raise exchange.refusal
                self._handle(exchange)
            except Exception as error:
                exchange.fail(error)
            exchange.body = b""
        # Reading goes on while a request runs, because that is how a client is seen to leave.
        full = len(self._exchanges) > 1 and (
            len(self._exchanges) > MAX_PIPELINED or len(self._exchanges[-1].body) >= SHARE_FROM_BYTES
        )
        if full != self._read_paused and not self._transport.is_closing():
            self._read_paused = full
            self._transport.pause_reading() if full else self._transport.resume_reading()

    def respond(self, exchange: Exchange, status: int, headers: bytes, body: Sequence[Buffer]) -> None:
        if not self._exchanges or self._exchanges[0] is not exchange or self._transport.is_closing():
            return
        self._exchanges.popleft()
        self._handling = False
        length = sum(map(len, body))
        if not exchange.keep_alive:
            headers += b"Connection: close\r\n"
        elif b"connection" in exchange.headers:  # HTTP/1.0 must be told
            headers += b"Connection: keep-alive\r\n"
        parts: list[Buffer] = [b"%s%sContent-Length: %d\r\n\r\n" % (_STATUS_LINES[status], headers, length)]
        parts += body if exchange.method != b"HEAD" else ()
        self._transport.writelines([b"".join(parts)] if length < _JOIN_BELOW_BYTES else parts)
        if exchange.refusal is not None:
            # Closing on unread bytes would reset the connection, and the client might never see why.
            self._transport.write_eof()
            asyncio.get_running_loop().call_later(LINGER_S, self._transport.abort)
        elif not exchange.keep_alive:
            self._transport.close()
        elif self._exchanges:
            asyncio.get_running_loop().call_soon(self._handle_next)

"""An HTTP/1.1 server connection. A large body is read straight into shared memory."""

import asyncio
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import cast

from inferbus.protocol.segments import Shared
from inferbus.protocol.tensors import Buffer
from inferbus.system.errors import Code, InferError
from inferbus.transfer.pool import SHARE_FROM_BYTES
from inferbus_gateway.core.admission import Reservation
from inferbus_gateway.core.compression import too_large
from inferbus_gateway.core.context import (
    COUNT_FROM_BYTES,
    IDLE_S,
    MAX_UNSENT_BYTES,
    READ_STEP_S,
    STEP_BYTES,
    Context,
    client_of,
    hang_up,
    peer_host,
)
from inferbus_gateway.http.exchange import JSON_LENGTH, STATUS_LINES, Exchange, Router, describe_error
from inferbus_gateway.http.framing import ChunkedBody, Head, take_head
from inferbus_gateway.http.write_queue import WriteQueue

MAX_READ_AHEAD_BYTES = 256 * 1024  # of pipelined requests; more than any one that is read this way
LINGER_S = 5

_RESPONSE_HEAD = b"%s%s%sContent-Length: %d\r\n\r\n"
_ALIGNMENT = 64
_SMALL_READ_BYTES = 16 * 1024
_JOIN_BELOW_BYTES = 16 * 1024
_scratch = memoryview(bytearray(64 * 1024))  # every connection empties it before another reads


class HttpConnection(asyncio.BufferedProtocol):
    """Requests are handled one at a time. Reading goes on meanwhile, because that is how a client is seen to leave."""

    def __init__(self, context: Context, router: Router) -> None:
        self.context = context
        self._handle, self._screen = router.handle, router.screen
        self._unread = bytearray()
        self._head: Head | None = None  # of the request whose body is being read
        self._usual_head: Head | None = None  # of the last request, if it came whole; most clients repeat it
        self._large: Shared | None = None
        self._unfilled: memoryview | None = None  # the rest of `_large`
        self._charge: Callable[[int], None] = lambda _: None
        self._chunked: ChunkedBody | None = None
        self._reservation: Reservation | None = None  # for the body that is being read
        self._exchange: Exchange | None = None
        self._response: Sequence[Buffer] = ()  # to `_exchange`, until it is written
        self._refused = self._closing = self._write_paused = self._read_paused = False
        self._reads = 0
        self._progress = (0, 0)
        self._progressed_at = time.monotonic()
        self._arriving: tuple[int, float] | None = None  # which request was seen unfinished, and since when
        self._requests = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._write_queue = WriteQueue(self._transport, self._write_queue_emptied)
        self.peer_host = peer_host(transport)
        self.context.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.context.connections.discard(self)
        exchange, self._exchange = self._exchange, None
        self._forget_input()
        self._write_queue.close()
        if exchange is not None:
            exchange.abandon()

    def close(self) -> None:
        self._closing = True
        if self._exchange is None:
            hang_up(self._transport)

    def check_progress(self) -> None:
        unwritten, now, limits = self._unwritten_bytes(), time.monotonic(), self.context.limits
        if (self._reads, unwritten) != self._progress or (self._exchange is not None and not unwritten):
            self._progress, self._progressed_at = (self._reads, unwritten), now
        if unwritten or self._exchange is not None or not (self._head or self._unread):
            self._arriving = None
            if now - self._progressed_at > (limits.stall_s if unwritten else IDLE_S):
                self._transport.abort()
            return
        if self._arriving is None or self._arriving[0] != self._requests:
            self._arriving = self._requests, now
        # A trickle is progress too, so the request as a whole has a limit.
        allowed_s = max(limits.timeout_s, limits.stall_s) if self._head else limits.stall_s
        if now - self._progressed_at > limits.stall_s or now - self._arriving[1] > allowed_s:
            problem = f"the request is arriving too slowly; the limit, --client-timeout-secs, is {limits.stall_s:g} s"
            self._refuse(InferError(Code.DEADLINE_EXCEEDED, problem), HTTPStatus.REQUEST_TIMEOUT)

    def pause_writing(self) -> None:
        self._write_paused = True
        self._write_queue.pause(True)
        self._tell_of_pressure()

    def resume_writing(self) -> None:
        self._write_paused = False
        self._write_queue.pause(False)
        self._tell_of_pressure()
        self.context.to_parse.add(self._catch_up)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled or _scratch

    def buffer_updated(self, nbytes: int) -> None:
        self._reads += 1
        if self._unfilled:
            self._unfilled = self._unfilled[nbytes:]
            try:
                self._charge(nbytes)
            except InferError as error:
                self._refuse(error)
        elif not self._refused:
            self._unread += _scratch[:nbytes]
        if self._exchange is None and not self._write_paused:
            if self._head is None and nbytes < _SMALL_READ_BYTES:
                self.context.to_parse.hurry(self._catch_up)
            else:  # at once, or the next read of a large body could not go to shared memory
                self._read_request()
        if len(self._unread) > MAX_READ_AHEAD_BYTES:
            self._pause_reading()

    def respond(self, exchange: Exchange, status: int, headers: bytes, body: Sequence[Buffer]) -> None:
        if exchange is not self._exchange or self._response:
            return
        head, length = exchange.head, len(body[0]) if len(body) == 1 else sum(map(len, body))
        start = _RESPONSE_HEAD % (STATUS_LINES[status], headers, head.connection_header, length)
        self._response = (start,) if head.method == b"HEAD" else (start, *body)
        if length < _JOIN_BELOW_BYTES:
            self._response = (b"".join(self._response),)
        elif length > STEP_BYTES:
            self._write_queue.add(self._response)
            self._response = (b"",)
            return
        self.context.to_write.hurry(self._write_response)

    def push(self, exchange: Exchange, parts: Sequence[bytes]) -> None:
        if exchange is not self._exchange or self._transport.is_closing():
            return
        if self._unwritten_bytes() > MAX_UNSENT_BYTES:
            self._transport.abort()
        elif self._write_queue.size or sum(map(len, parts)) > STEP_BYTES:
            self._write_queue.add(parts)
            self._tell_of_pressure()
        else:
            self._transport.write(b"".join(parts))

    def end_stream(self, exchange: Exchange) -> None:
        if exchange is self._exchange:
            self._closing |= not exchange.head.knows_chunks
            self._response = (b"0\r\n\r\n" if exchange.head.knows_chunks else b"",)
            if not self._write_queue.size:
                self._write_response()

    def _unwritten_bytes(self) -> int:
        return self._transport.get_write_buffer_size() + self._write_queue.size

    def _write_queue_emptied(self) -> None:
        self._write_response() if self._response else self._tell_of_pressure()

    def _tell_of_pressure(self) -> None:
        if self._exchange is not None and self._exchange.on_pressure is not None:
            self._exchange.on_pressure(self._write_paused or self._write_queue.size > 0)

    def _pause_reading(self) -> None:
        if not self._read_paused:
            self._read_paused = True
            self._transport.pause_reading()

    def _write_response(self) -> None:
        exchange, response = self._exchange, self._response
        self._exchange, self._response = None, ()
        if exchange is None or self._transport.is_closing():
            return
        self._transport.writelines(response)
        if self._closing or not exchange.head.keep_alive:
            hang_up(self._transport)
        elif self._unread:
            self.context.to_parse.add(self._catch_up)

    def _catch_up(self) -> None:
        if self._exchange is None and not (self._write_paused or self._transport.is_closing()):
            self._read_request()
            if self._read_paused and len(self._unread) <= MAX_READ_AHEAD_BYTES:
                self._read_paused = False
                self._transport.resume_reading()

    def _read_request(self) -> None:
        unread, head = self._unread, self._usual_head
        if head is not None and len(unread) == head.whole_bytes and unread.startswith(head.raw):
            del unread[: len(head.raw)]  # which moves nothing, where a slice would copy
            body: Buffer | Shared | None = bytes(unread)
            unread.clear()
        else:
            try:
                if (head := self._head or self._take_head()) is None:
                    return
                body = self._take_body(head)
            except InferError as error:
                self._refuse(error)
                return
        if body is None:
            return
        self._head = None
        self._requests += 1
        exchange = self._exchange = Exchange(self, head, body)
        try:
            self._handle(exchange)
        except Exception as error:
            exchange.fail(error)
        exchange.body = b""

    def _take_head(self) -> Head | None:
        if not self._unread or (head := take_head(self._unread)) is None:
            return None
        if head.chunked or len(self._unread) < head.length or head.length > self.context.limits.request_bytes:
            self._prepare_for_body(head)
        else:
            self._usual_head = head
        return head

    def _prepare_for_body(self, head: Head) -> None:
        self._head, self._usual_head = head, None
        if head.length > self.context.limits.request_bytes:
            raise too_large(f"{head.length} bytes", self.context.limits.request_bytes)
        exchange = Exchange(self, head, b"")
        if head.chunked or head.length >= SHARE_FROM_BYTES:
            self._screen(exchange)
        if head.chunked or head.length >= COUNT_FROM_BYTES:
            self._reservation = Reservation(self.context.budget, client_of(exchange))
        if head.chunked:
            self._chunked = ChunkedBody()
        elif head.length >= SHARE_FROM_BYTES:
            json_length = head.headers.get(JSON_LENGTH, b"")
            padding = -int(json_length[-18:]) % _ALIGNMENT if json_length.isdigit() else 0  # aligns the first tensor
            whole, self._charge = self.context.pool.allocate_unfilled(padding + head.length, exchange.identity.tenant)
            self._large = whole.part(padding, head.length)
            view, begun = self._large.view(), self._unread[: head.length]
            self._charge(len(begun))
            view[: len(begun)] = begun
            del self._unread[: len(begun)]
            self._unfilled = view[len(begun) :]
        if head.expects_continue:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _take_body(self, head: Head) -> Buffer | Shared | None:
        body: Buffer | Shared | None = None
        if self._large is not None:
            arrived = len(self._large) - len(self._unfilled or b"")
            if not self._unfilled:
                body, self._large, self._unfilled = self._large, None, None
        elif self._chunked is not None:
            whole, arrived = self._take_chunks(self._chunked), self._chunked.size
            if arrived > self.context.limits.request_bytes:
                raise too_large(f"at least {arrived} bytes", self.context.limits.request_bytes)
            if whole:
                body, self._chunked = self._chunked.body, None
        elif (arrived := len(self._unread)) >= head.length:
            body = bytes(self._unread[: head.length])
            del self._unread[: head.length]
        if self._reservation is not None:
            self._reservation.resize(arrived) if body is None else self._end_reservation()
        return body

    def _take_chunks(self, chunked: ChunkedBody) -> bool:
        began_at = time.monotonic()
        whole = chunked.take(self._unread)
        if not whole and time.monotonic() - began_at > READ_STEP_S and not self._read_paused:  # tiny chunks
            self._pause_reading()
            self.context.to_parse.add(self._catch_up)
        return whole

    def _end_reservation(self) -> None:
        if self._reservation is not None:
            self._reservation.resize(0)
            self._reservation = None

    def _refuse(self, error: InferError, status: int | None = None) -> None:
        """Answer a request that cannot be read. Nothing after it can be either."""
        self._refused = True
        self._forget_input()
        usual_status, headers, body = describe_error(error)
        start = _RESPONSE_HEAD % (STATUS_LINES[status or usual_status], headers, b"Connection: close\r\n", len(body))
        self._transport.write(start + body)
        # Closing on unread bytes would reset the connection, and the client might never see why.
        if self._transport.can_write_eof():  # TLS cannot
            self._transport.write_eof()
        asyncio.get_running_loop().call_later(LINGER_S, self._transport.abort)

    def _forget_input(self) -> None:
        self._unread.clear()
        self._end_reservation()
        self._head = self._usual_head = self._large = self._unfilled = self._chunked = None

"""The server side of an HTTP/2 connection, as much of it as gRPC uses: streams and flow control."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol, cast

from inferbus_gateway.core.context import IDLE_S, READ_STEP_S, Context, hang_up, peer_host
from inferbus_gateway.grpc import frames as h2
from inferbus_gateway.grpc.frames import Headers, ProtocolError, Reason, Setting

MAX_STREAMS = 8192
MAX_FRAME_BYTES = 2**20
RECEIVE_WINDOW = 16 * 2**20

_OUR_SETTINGS = {
    Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    Setting.INITIAL_WINDOW_SIZE: RECEIVE_WINDOW,
    Setting.MAX_FRAME_SIZE: MAX_FRAME_BYTES,
    Setting.MAX_HEADER_LIST_SIZE: h2.MAX_HEADER_BYTES,
}
_WRITE_AT_BYTES = 2**20
_MAX_UNREAD_BYTES = 64 * 2**20
_LONG_READ_BYTES = 64 * 1024
_TURN_S = 0.02  # of work on one read's frames, before other connections have theirs
_NOT_HTTP2 = (
    b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\nThis port serves gRPC; HTTP has a port of its own.\n"
)


class Receiver(Protocol):
    def data_received(self, data: bytes) -> None: ...

    def request_ended(self) -> None: ...

    def drained(self) -> None:
        """Every message pushed so far has been sent."""

    def closing(self) -> None:
        """The connection will close once its streams have ended."""

    def abandoned(self) -> None:
        """The stream was reset, or its connection lost."""


class Stream:
    __slots__ = (
        "connection",
        "id",
        "queued",
        "queued_bytes",
        "receiver",
        "receiving",
        "trailers",
        "uncredited",
        "unsent",
        "window",
    )

    def __init__(self, connection: "Http2Connection", stream_id: int, window: int) -> None:
        self.connection = connection
        self.id = stream_id
        self.receiver: Receiver | None = None
        self.receiving = True
        self.uncredited = 0  # received, and not yet given back to the peer's window
        self.window = window  # what the peer will take
        self.unsent = memoryview(b"")
        self.queued: deque[bytes | memoryview] | None = None  # messages that wait behind `unsent`
        self.queued_bytes = 0
        self.trailers = b""  # until they are given, the response is not whole


class Http2Connection(asyncio.Protocol):
    def __init__(self, context: Context, accept: Callable[[Stream, Headers], Receiver]) -> None:
        self.buffered_bytes = 0  # of requests that are not yet whole, as their receivers count them
        self._context = context
        self._accept = accept
        self._loop = asyncio.get_running_loop()
        self._decoder = h2.HeaderDecoder()
        self._partial = bytearray()
        self._needed = len(h2.PREFACE)
        self._greeted = False
        self._continuing: tuple[int, int, bytes] | None = None  # a stream, its flags, and its headers so far
        self._streams: dict[int, Stream] = {}
        self._blocked: dict[int, Stream] = {}
        self._last_stream_id = 0
        self._uncredited = 0
        self._window = self._stream_window = h2.DEFAULT_WINDOW
        self._frame_bytes = h2.DEFAULT_FRAME_BYTES
        self._table_update = b""
        self._out: list[bytes | memoryview] = []
        self._out_bytes = 0
        self._write_paused = self._closing = self._took_data = False
        self._read_paused = False
        self._yielding = False  # it has sent its share of this turn of the loop
        self._active_at = self._reading_at = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer_host = peer_host(transport)
        self._context.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._context.connections.discard(self)
        for stream in list(self._streams.values()):
            self._abandon(stream)

    def close(self) -> None:
        self._closing = True
        if self._greeted:
            self._say_goodbye(Reason.NO_ERROR, "")
        for stream in list(self._streams.values()):
            if stream.receiver is not None:
                stream.receiver.closing()
        self._close_if_done()

    def check_progress(self) -> None:
        now, stall_s = time.monotonic(), self._context.limits.stall_s
        if self._took_data or not self._blocked:
            self._took_data, self._reading_at = False, now
        unfinished = self.buffered_bytes or self._partial or self._continuing or not self._greeted
        waits_for_peer = self._blocked or self._write_paused or unfinished
        if now - self._reading_at > stall_s:  # pings and new requests do not excuse a peer that takes no answer
            self._transport.abort()
        elif self._streams and not waits_for_peer:
            self._active_at = now
        elif now - self._active_at > (stall_s if waits_for_peer else IDLE_S):
            self._transport.abort() if waits_for_peer else self.close()

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        self._active_at = time.monotonic()
        self._loop.call_soon(self._send_blocked)

    def unsent_bytes(self) -> int:
        return sum(len(stream.unsent) + stream.queued_bytes for stream in self._blocked.values())

    def answer(self, stream: Stream, headers: bytes, body: bytes, trailers: bytes) -> None:
        """Send a whole response. Without a body, `headers` ends the stream and `trailers` is not used."""
        if self._streams.get(stream.id) is not stream:
            return
        stream.receiver = None
        if not body:
            self._end_stream(stream, headers)
            return
        self._send_headers(stream.id, headers, h2.END_HEADERS)
        stream.unsent, stream.trailers = memoryview(body), trailers
        self._send_data(stream)

    def begin(self, stream: Stream, headers: bytes) -> None:
        """Start a response of any number of messages."""
        stream.queued = deque()
        self._send_headers(stream.id, headers, h2.END_HEADERS)

    def push(self, stream: Stream, message: bytes | memoryview) -> None:
        if stream.queued is not None and stream.id in self._streams:
            stream.queued.append(message)
            stream.queued_bytes += len(message)
            if stream.id not in self._blocked:
                self._send_data(stream)

    def finish(self, stream: Stream, trailers: bytes) -> None:
        if stream.id in self._streams and not stream.trailers:
            stream.receiver, stream.trailers = None, trailers
            if stream.id not in self._blocked:
                self._send_data(stream)

    def data_received(self, data: bytes) -> None:
        self._active_at = time.monotonic()
        if self._partial or len(data) < self._needed:
            self._partial += data
            if len(self._partial) < self._needed and (self._greeted or h2.PREFACE.startswith(self._partial)):
                return
            data, self._partial = bytes(self._partial), bytearray()
        try:
            self._read_frames(data if self._greeted else self._greet(data))
        except ProtocolError as error:
            self._say_goodbye(error.reason, str(error))
            self._flush()
            self._transport.close()
            return
        if len(data) >= _LONG_READ_BYTES and time.monotonic() - self._active_at > READ_STEP_S:
            self._read_later()

    def _read_later(self) -> None:
        if not (self._read_paused or self._transport.is_closing()):
            self._read_paused = True
            self._transport.pause_reading()
            self._loop.call_soon(self._read_on)

    def _read_on(self) -> None:
        self._read_paused = False
        if self._partial and not self._transport.is_closing():
            self.data_received(b"")
        if not (self._read_paused or self._transport.is_closing()):
            self._transport.resume_reading()

    def _send_on(self) -> None:
        self._yielding = False
        self._send_blocked()

    def _greet(self, data: bytes) -> bytes:
        if not data.startswith(h2.PREFACE):
            self._transport.write(_NOT_HTTP2)
            self._transport.close()
            return b""
        self._greeted = True
        self._send(h2.frame(h2.SETTINGS, 0, 0, b"".join(h2.SETTING.pack(*pair) for pair in _OUR_SETTINGS.items())))
        self._send(h2.frame(h2.WINDOW_UPDATE, 0, 0, (RECEIVE_WINDOW - h2.DEFAULT_WINDOW).to_bytes(4)))
        return data[len(h2.PREFACE) :]

    def _read_frames(self, data: bytes) -> None:
        start, self._needed = 0, h2.HEAD.size
        while len(data) - start >= h2.HEAD.size:
            length_and_kind, flags, stream_id = h2.HEAD.unpack_from(data, start)
            length = length_and_kind >> 8
            if length > MAX_FRAME_BYTES:
                raise ProtocolError(Reason.FRAME_SIZE_ERROR, f"a frame exceeds {MAX_FRAME_BYTES} bytes")
            end = start + h2.HEAD.size + length
            if end > len(data):
                self._needed = end - start
                break
            self._receive(length_and_kind & 0xFF, flags, stream_id & h2.STREAM_MASK, data[end - length : end])
            start = end
            if start < len(data) and time.monotonic() - self._active_at > _TURN_S:
                self._read_later()
                break
        self._partial += memoryview(data)[start:]

    def _receive(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if self._continuing is not None or kind == h2.CONTINUATION:
            if self._continuing is None or kind != h2.CONTINUATION or stream_id != self._continuing[0]:
                raise ProtocolError(Reason.PROTOCOL_ERROR, "a header block is interrupted, or was never begun")
            _, first_flags, block = self._continuing
            self._receive_header_block(stream_id, first_flags | flags & h2.END_HEADERS, block + payload)
        elif kind == h2.DATA:
            self._receive_data(flags, stream_id, payload)
        elif kind == h2.HEADERS:
            block = h2.without_padding(payload) if flags & h2.PADDED else payload
            self._receive_header_block(stream_id, flags, block[5:] if flags & h2.HAS_PRIORITY else block)
        elif kind == h2.WINDOW_UPDATE:
            self._receive_credit(stream_id, h2.number_in(payload))
        elif kind == h2.RST_STREAM:
            if stream := self._streams.get(stream_id):
                self._abandon(stream)
        elif kind == h2.PING and not flags & h2.ACK:
            self._send(h2.frame(h2.PING, h2.ACK, 0, payload[:8]))
        elif kind == h2.SETTINGS and not flags & h2.ACK:
            self._receive_settings(payload)

    def _receive_header_block(self, stream_id: int, flags: int, block: bytes) -> None:
        if len(block) > h2.MAX_HEADER_BYTES:
            raise ProtocolError(Reason.ENHANCE_YOUR_CALM, f"a call's metadata exceeds {h2.MAX_HEADER_BYTES} bytes")
        self._continuing = None if flags & h2.END_HEADERS else (stream_id, flags, block)
        if self._continuing is not None:
            return
        headers = self._decoder.decode(block)  # even for a stream that is refused: the table must stay in step
        if not stream_id % 2:
            raise ProtocolError(Reason.PROTOCOL_ERROR, "a client's streams have odd numbers")
        if stream_id > self._last_stream_id:
            if len(self._streams) >= MAX_STREAMS or self._closing:
                self._reset(stream_id, Reason.REFUSED_STREAM)
                return
            self._last_stream_id = stream_id
            opened = self._streams[stream_id] = Stream(self, stream_id, self._stream_window)
            opened.receiver = self._accept(opened, headers)
        if flags & h2.END_STREAM and (stream := self._streams.get(stream_id)):
            self._end_request(stream)

    def _receive_data(self, flags: int, stream_id: int, payload: bytes) -> None:
        # Receivers bound what they keep, so the peer's windows are opened as fast as it fills them.
        self._uncredited = self._credit(0, self._uncredited + len(payload))
        stream = self._streams.get(stream_id)
        if stream is None or not stream.receiving:
            return
        stream.uncredited = self._credit(stream_id, stream.uncredited + len(payload))
        if stream.receiver is not None:
            stream.receiver.data_received(h2.without_padding(payload) if flags & h2.PADDED else payload)
        if flags & h2.END_STREAM:
            self._end_request(stream)

    def _credit(self, stream_id: int, uncredited: int) -> int:
        if uncredited < RECEIVE_WINDOW // 2:
            return uncredited
        self._send(h2.frame(h2.WINDOW_UPDATE, 0, stream_id, uncredited.to_bytes(4)))
        return 0

    def _end_request(self, stream: Stream) -> None:
        receiving, stream.receiving = stream.receiving, False
        if receiving and stream.receiver is not None:
            stream.receiver.request_ended()

    def _receive_credit(self, stream_id: int, credit: int) -> None:
        if stream_id == 0:
            self._window += credit
        elif stream := self._streams.get(stream_id):
            stream.window += credit
        if self._blocked:
            self._send_blocked()

    def _receive_settings(self, payload: bytes) -> None:
        if len(payload) % h2.SETTING.size:
            raise ProtocolError(Reason.FRAME_SIZE_ERROR, "a SETTINGS frame ends within a setting")
        settings = dict(h2.SETTING.iter_unpack(payload))
        window = settings.get(Setting.INITIAL_WINDOW_SIZE, self._stream_window)
        frame_bytes = settings.get(Setting.MAX_FRAME_SIZE, self._frame_bytes)
        if window > h2.MAX_WINDOW or not h2.DEFAULT_FRAME_BYTES <= frame_bytes < 2**24:
            raise ProtocolError(Reason.PROTOCOL_ERROR, "a setting is out of range")
        for stream in self._streams.values():
            stream.window += window - self._stream_window
        self._stream_window, self._frame_bytes = window, frame_bytes
        if Setting.HEADER_TABLE_SIZE in settings:
            self._table_update = h2.EMPTY_TABLE
        self._send(h2.frame(h2.SETTINGS, h2.ACK, 0, b""))
        self._send_blocked()

    def _send_blocked(self) -> None:
        for stream in list(self._blocked.values()):
            if self._window <= 0 or self._write_paused or self._yielding:
                return
            if self._blocked.pop(stream.id, None):  # it goes to the back if it is blocked again
                self._send_data(stream)

    def _send_data(self, stream: Stream) -> None:
        while stream.unsent or stream.queued:
            if stream.queued and not stream.unsent:
                stream.unsent = memoryview(stream.queued.popleft())
                stream.queued_bytes -= len(stream.unsent)
            size = min(len(stream.unsent), stream.window, self._window, self._frame_bytes)
            if size <= 0 or self._write_paused or self._yielding:
                self._blocked[stream.id] = stream
                return
            self._send(h2.frame_head(h2.DATA, 0, stream.id, size))
            self._send(stream.unsent[:size])
            stream.unsent = stream.unsent[size:]
            stream.window -= size
            self._window -= size
            self._took_data = True
        if stream.trailers:
            self._end_stream(stream, stream.trailers)
        elif stream.receiver is not None:
            stream.receiver.drained()

    def _end_stream(self, stream: Stream, block: bytes) -> None:
        self._send_headers(stream.id, block, h2.END_HEADERS | h2.END_STREAM)
        if stream.receiving:
            self._reset(stream.id, Reason.NO_ERROR)
        self._streams.pop(stream.id, None)
        self._close_if_done()

    def _abandon(self, stream: Stream) -> None:
        del self._streams[stream.id]
        self._blocked.pop(stream.id, None)
        receiver, stream.receiver = stream.receiver, None
        if receiver is not None:
            receiver.abandoned()
        self._close_if_done()

    def _close_if_done(self) -> None:
        if self._closing and not self._streams:
            self._flush()
            hang_up(self._transport)

    def _send_headers(self, stream_id: int, block: bytes, flags: int) -> None:
        self._send(h2.frame(h2.HEADERS, flags, stream_id, self._table_update + block))
        self._table_update = b""

    def _reset(self, stream_id: int, reason: Reason) -> None:
        self._send(h2.frame(h2.RST_STREAM, 0, stream_id, reason.to_bytes(4)))

    def _say_goodbye(self, reason: Reason, message: str) -> None:
        self._send(h2.frame(h2.GOAWAY, 0, 0, self._last_stream_id.to_bytes(4) + reason.to_bytes(4) + message.encode()))

    def _send(self, data: bytes | memoryview) -> None:
        if not self._out:
            self._loop.call_soon(self._flush)  # one write for all that a loop turn answers
        self._out.append(data)
        self._out_bytes += len(data)
        if self._out_bytes >= _WRITE_AT_BYTES:
            self._flush()
            if not self._yielding:
                self._yielding = True
                self._loop.call_soon(self._send_on)

    def _flush(self) -> None:
        out, self._out, self._out_bytes = self._out, [], 0
        if out and not self._transport.is_closing():
            self._transport.write(b"".join(out))
            # Only data obeys flow control, so a peer that asks without reading could grow the buffer for ever.
            if self._transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
                self._transport.abort()

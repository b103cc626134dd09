"""The socket of an HTTP/2 connection: it cuts reads into frames, gathers writes, and watches for stalls."""

import asyncio
import time
from collections.abc import Callable
from typing import cast

from inferbus_gateway.core.context import IDLE_S, READ_STEP_S, Context, hang_up, peer_host
from inferbus_gateway.grpc import frames as h2
from inferbus_gateway.grpc.frames import Headers, ProtocolError, Reason
from inferbus_gateway.grpc.session import MAX_FRAME_BYTES, Http2Session, Receiver, Stream

_WRITE_AT_BYTES = 2**20
_MAX_UNREAD_BYTES = 64 * 2**20
_LONG_READ_BYTES = 64 * 1024
_TURN_S = 0.02  # of work on one read's frames, before other connections have theirs
_NOT_HTTP2 = (
    b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\nThis port serves gRPC; HTTP has a port of its own.\n"
)


class Http2Connection(asyncio.Protocol):
    def __init__(self, context: Context, accept: Callable[[Stream, Headers], Receiver]) -> None:
        self._context = context
        self._accept = accept
        self._loop = asyncio.get_running_loop()
        self._partial = bytearray()
        self._needed = len(h2.PREFACE)
        self._out: list[bytes | memoryview] = []
        self._out_bytes = 0
        self._greeted = self._read_paused = self._write_paused = False
        self._yielding = False  # it has sent its share of this turn of the loop
        self._data_frames_seen = 0  # by the last check of progress
        self._active_at = self._reading_at = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._session = Http2Session(peer_host(transport), self._accept, self._send, self._hang_up)
        self._context.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._context.connections.discard(self)
        self._session.abort()

    def close(self) -> None:
        if self._greeted:
            self._session.go_away(Reason.NO_ERROR, "")
        self._session.close()

    def check_progress(self) -> None:
        session, now, stall_s = self._session, time.monotonic(), self._context.limits.stall_s
        if session.data_frames_sent != self._data_frames_seen or not session.is_blocked:
            self._data_frames_seen, self._reading_at = session.data_frames_sent, now
        unfinished = self._partial or not self._greeted or session.is_mid_request()
        waits_for_peer = session.is_blocked or self._write_paused or unfinished
        if now - self._reading_at > stall_s:  # pings and new requests do not excuse a peer that takes no answer
            self._transport.abort()
        elif session.has_streams and not waits_for_peer:
            self._active_at = now
        elif now - self._active_at > (stall_s if waits_for_peer else IDLE_S):
            self._transport.abort() if waits_for_peer else self.close()

    def pause_writing(self) -> None:
        self._write_paused = True
        self._session.pause(True)

    def resume_writing(self) -> None:
        self._write_paused = False
        self._session.pause(self._yielding)
        self._active_at = time.monotonic()
        self._loop.call_soon(self._session.send_blocked)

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
            self._session.go_away(error.reason, str(error))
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
        self._session.pause(self._write_paused)
        self._session.send_blocked()

    def _greet(self, data: bytes) -> bytes:
        if not data.startswith(h2.PREFACE):
            self._transport.write(_NOT_HTTP2)
            self._transport.close()
            return b""
        self._greeted = True
        self._session.greet()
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
            self._session.receive(length_and_kind & 0xFF, flags, stream_id & h2.STREAM_MASK, data[end - length : end])
            start = end
            if start < len(data) and time.monotonic() - self._active_at > _TURN_S:
                self._read_later()
                break
        self._partial += memoryview(data)[start:]

    def _hang_up(self) -> None:
        self._flush()
        hang_up(self._transport)

    def _send(self, data: bytes | memoryview) -> None:
        if not self._out:
            self._loop.call_soon(self._flush)  # one write for all that a loop turn answers
        self._out.append(data)
        self._out_bytes += len(data)
        if self._out_bytes >= _WRITE_AT_BYTES:
            self._flush()
            if not self._yielding:
                self._yielding = True
                self._session.pause(True)
                self._loop.call_soon(self._send_on)

    def _flush(self) -> None:
        out, self._out, self._out_bytes = self._out, [], 0
        if out and not self._transport.is_closing():
            self._transport.write(b"".join(out))
            # Only data obeys flow control, so a peer that asks without reading could grow the buffer for ever.
            if self._transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
                self._transport.abort()

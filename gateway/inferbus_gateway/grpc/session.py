"""The server's state of one HTTP/2 connection, as much of it as gRPC uses: streams and flow control. No I/O.

A stream is in `_streams` from its headers until its trailers are sent or it is reset, and in `_blocked` while it has
data that a window or a pause holds back. Only data obeys those; every other frame is sent at once.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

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


class Receiver(Protocol):
    def data_received(self, data: bytes) -> None: ...

    def request_ended(self) -> None: ...

    def is_mid_request(self) -> bool:
        """Whether it holds part of a request, and waits for the rest."""

    def drained(self) -> None:
        """Every message pushed so far has been sent."""

    def closing(self) -> None:
        """The connection will close once its streams have ended."""

    def abandoned(self) -> None:
        """The stream was reset, or its connection lost."""


class Stream:
    __slots__ = (
        "id",
        "queued",
        "queued_bytes",
        "receiver",
        "receiving",
        "session",
        "trailers",
        "uncredited",
        "unsent",
        "window",
    )

    def __init__(self, session: "Http2Session", stream_id: int, window: int) -> None:
        self.session = session
        self.id = stream_id
        self.receiver: Receiver | None = None
        self.receiving = True
        self.uncredited = 0  # received, and not yet given back to the peer's window
        self.window = window  # what the peer will take
        self.unsent = memoryview(b"")
        self.queued: deque[bytes | memoryview] | None = None  # messages that wait behind `unsent`
        self.queued_bytes = 0
        self.trailers = b""  # until they are given, the response is not whole


class Http2Session:
    def __init__(
        self,
        peer_host: str,
        accept: Callable[[Stream, Headers], Receiver],
        send: Callable[[bytes | memoryview], None],
        on_closed: Callable[[], None],
    ) -> None:
        self.peer_host = peer_host
        self.data_frames_sent = 0
        self._accept, self._send, self._on_closed = accept, send, on_closed
        self._decoder = h2.HeaderDecoder()
        self._continuing: tuple[int, int, bytes] | None = None  # a stream, its flags, and its headers so far
        self._streams: dict[int, Stream] = {}
        self._blocked: dict[int, Stream] = {}
        self._last_stream_id = 0
        self._uncredited = 0
        self._window = self._stream_window = h2.DEFAULT_WINDOW
        self._frame_bytes = h2.DEFAULT_FRAME_BYTES
        self._table_update = b""
        self._paused = self._closing = False

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    @property
    def is_blocked(self) -> bool:
        return bool(self._blocked)

    def is_mid_request(self) -> bool:
        receivers = (stream.receiver for stream in self._streams.values())
        return self._continuing is not None or any(each.is_mid_request() for each in receivers if each is not None)

    def greet(self) -> None:
        self._send(h2.frame(h2.SETTINGS, 0, 0, b"".join(h2.SETTING.pack(*pair) for pair in _OUR_SETTINGS.items())))
        self._send(h2.frame(h2.WINDOW_UPDATE, 0, 0, (RECEIVE_WINDOW - h2.DEFAULT_WINDOW).to_bytes(4)))

    def pause(self, paused: bool) -> None:
        """Holds data back. After the pause, `send_blocked` sends it."""
        self._paused = paused

    def close(self) -> None:
        """Refuse new streams, and call `on_closed` once the open ones have ended."""
        self._closing = True
        for stream in list(self._streams.values()):
            if stream.receiver is not None:
                stream.receiver.closing()
        self._close_if_done()

    def abort(self) -> None:
        """The connection is lost."""
        # Or a cycle would keep its buffers until the next collection.
        self._send, self._on_closed = lambda _: None, lambda: None
        for stream in list(self._streams.values()):
            self._abandon(stream)

    def unsent_bytes(self) -> int:
        return sum(len(stream.unsent) + stream.queued_bytes for stream in self._blocked.values())

    def answer(self, stream: Stream, headers: bytes, body: bytes, trailers: bytes) -> None:
        """Send a whole response. Without a body, `headers` ends the stream and `trailers` is not used."""
        if self._streams.get(stream.id) is not stream:
            return
        stream.receiver = None
        if not (size := len(body)):
            self._end_stream(stream, headers)
        elif size > h2.DEFAULT_FRAME_BYTES or size > stream.window or size > self._window or self._paused:
            self._send_headers(stream.id, headers, h2.END_HEADERS)
            stream.unsent, stream.trailers = memoryview(body), trailers
            self._send_data(stream)
        else:  # most fit one frame, and go out in one piece
            headers, self._table_update = self._table_update + headers, b""
            first = h2.HEAD.pack(len(headers) << 8 | h2.HEADERS, h2.END_HEADERS, stream.id)
            data = h2.HEAD.pack(size << 8 | h2.DATA, 0, stream.id)
            last = h2.HEAD.pack(len(trailers) << 8 | h2.HEADERS, h2.END_HEADERS | h2.END_STREAM, stream.id)
            self._window -= size
            self.data_frames_sent += 1
            self._send(b"".join((first, headers, data, body, last, trailers)))
            self._forget(stream)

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

    def receive(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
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
            self.send_blocked()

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
        self.send_blocked()

    def send_blocked(self) -> None:
        for stream in list(self._blocked.values()):
            if self._window <= 0 or self._paused:
                return
            if self._blocked.pop(stream.id, None):  # it goes to the back if it is blocked again
                self._send_data(stream)

    def _send_data(self, stream: Stream) -> None:
        while stream.unsent or stream.queued:
            if stream.queued and not stream.unsent:
                stream.unsent = memoryview(stream.queued.popleft())
                stream.queued_bytes -= len(stream.unsent)
            size = min(len(stream.unsent), stream.window, self._window, self._frame_bytes)
            if size <= 0 or self._paused:
                self._blocked[stream.id] = stream
                return
            self._send(h2.frame_head(h2.DATA, 0, stream.id, size))
            self._send(stream.unsent[:size])
            stream.unsent = stream.unsent[size:]
            stream.window -= size
            self._window -= size
            self.data_frames_sent += 1
        if stream.trailers:
            self._end_stream(stream, stream.trailers)
        elif stream.receiver is not None:
            stream.receiver.drained()

    def _end_stream(self, stream: Stream, block: bytes) -> None:
        self._send_headers(stream.id, block, h2.END_HEADERS | h2.END_STREAM)
        self._forget(stream)

    def _forget(self, stream: Stream) -> None:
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
            self._on_closed()

    def _send_headers(self, stream_id: int, block: bytes, flags: int) -> None:
        self._send(h2.frame(h2.HEADERS, flags, stream_id, self._table_update + block))
        self._table_update = b""

    def _reset(self, stream_id: int, reason: Reason) -> None:
        self._send(h2.frame(h2.RST_STREAM, 0, stream_id, reason.to_bytes(4)))

    def go_away(self, reason: Reason, message: str) -> None:
        self._send(h2.frame(h2.GOAWAY, 0, 0, self._last_stream_id.to_bytes(4) + reason.to_bytes(4) + message.encode()))

"""Where an HTTP/1.1 request's head and body end. No I/O."""

import contextlib
import mmap
import re
from functools import lru_cache

import httptools

from inferbus.system.errors import invalid, quoted
from inferbus.system.mappings import LARGE_BYTES, new_mapping

MAX_HEAD_BYTES = 64 * 1024

_MAX_REMEMBERED_BYTES = 2048
_MAP_FROM_BYTES = 4 * 2**20
_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,15})(?:[ \t]*;[^\r\n]*)?")


class Head:
    """A request line and its headers. Equal heads share one object, so it must not be changed."""

    def __init__(self, raw: bytes) -> None:
        self.raw, self.target = raw, b""
        self.headers: dict[bytes, bytes] = {}
        parser = httptools.HttpRequestParser(self)
        try:
            with contextlib.suppress(httptools.HttpParserUpgrade):  # an offer of HTTP/2, which may be passed over
                parser.feed_data(raw)
        except httptools.HttpParserError as error:
            raise invalid(f"not an HTTP/1.1 request ({error}); gRPC has a port of its own") from None
        self.method = parser.get_method()
        self.keep_alive = parser.should_keep_alive()
        self.length = int(self.headers.get(b"content-length", b"0")[-20:])  # the parser allows only zeros before those
        self.whole_bytes = len(raw) + self.length
        self.chunked = b"transfer-encoding" in self.headers
        if self.chunked and (coding := self.headers[b"transfer-encoding"]).lower() != b"chunked":
            raise invalid(f"Transfer-Encoding is {quoted(coding.decode('latin-1'))}; expected chunked, or none")
        self.expects_continue = b"expect" in self.headers
        self.knows_chunks = parser.get_http_version() != "1.0"
        said = b"" if self.knows_chunks else b"Connection: keep-alive\r\n"
        self.connection_header = said if self.keep_alive else b"Connection: close\r\n"

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.rstrip(b" \t")


_remembered_head = lru_cache(512)(Head)  # a client sends much the same head every time


def take_head(unread: bytearray) -> Head | None:
    """Take a head off the front of what has been read, if all of it is there."""
    if unread[0] in b"\r\n":
        del unread[: len(unread) - len(unread.lstrip(b"\r\n"))]
    end = unread.find(b"\r\n\r\n", 0, MAX_HEAD_BYTES) + 4
    if end < 4:
        if len(unread) >= MAX_HEAD_BYTES:
            raise invalid(f"the request's headers exceed {MAX_HEAD_BYTES} bytes")
        if b"\n\n" in unread or not (unread[:1].isalpha() or not unread):
            raise invalid("not an HTTP/1.1 request: expected plain text, with lines that end in CRLF")
        return None
    raw = bytes(unread[:end])
    del unread[:end]
    return _remembered_head(raw) if end <= _MAX_REMEMBERED_BYTES else Head(raw)


class ChunkedBody:
    def __init__(self) -> None:
        self.size = 0
        self._body: bytearray | mmap.mmap = bytearray()
        self._left_in_chunk = 0
        self._after_data = self._in_trailers = False

    @property
    def body(self) -> memoryview:
        return memoryview(self._body)[: self.size]

    def take(self, unread: bytearray) -> bool:
        """Take what belongs to the body off the front of what has been read. Says whether that was all of it."""
        while unread:
            if self._left_in_chunk:
                piece = unread[: self._left_in_chunk]
                del unread[: len(piece)]
                self._append(piece)
                self._left_in_chunk -= len(piece)
                continue
            end = unread.find(b"\r\n")
            if end < 0 and len(unread) < MAX_HEAD_BYTES:
                break
            line = bytes(unread[:end])
            del unread[: end + 2]
            if end >= 0 and self._in_trailers:
                if not line:
                    return True
            elif self._after_data and not line:
                self._after_data = False
            elif end >= 0 and not self._after_data and (match := _CHUNK_LINE.fullmatch(line)):
                self._left_in_chunk = int(match[1], 16)
                self._after_data, self._in_trailers = True, not self._left_in_chunk
            else:
                raise invalid(f"the chunked body has {quoted(line[:40])} where a chunk's size or end was expected")
        return False

    def _append(self, piece: bytearray) -> None:
        end = self.size + len(piece)
        if isinstance(self._body, bytearray) and end > _MAP_FROM_BYTES:  # so that it is not freed on the event loop
            begun, self._body = self._body, new_mapping(-1, max(LARGE_BYTES, end), private=True)
            self._body[: self.size] = begun
        elif isinstance(self._body, mmap.mmap) and end > len(self._body):
            self._body.resize(2 * end)
        self._body[self.size : end] = piece
        self.size = end

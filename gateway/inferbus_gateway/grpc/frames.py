"""HTTP/2's frames and header blocks (RFC 9113 and RFC 7541). No I/O."""

import enum
import struct
from collections.abc import Iterable

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEAD = struct.Struct(">IBI")  # length and type, flags, stream
SETTING = struct.Struct(">HI")
STREAM_MASK = MAX_WINDOW = 2**31 - 1
DEFAULT_WINDOW = 65535
DEFAULT_FRAME_BYTES = 16384
MAX_HEADER_BYTES = 64 * 1024
EMPTY_TABLE = b"\x20"  # tells the peer's decoder that we keep no dynamic table

# Plain numbers, since these are compared for every frame.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM = ACK = 0x1
END_HEADERS, PADDED, HAS_PRIORITY = 0x4, 0x8, 0x20

Headers = dict[bytes, bytes]


class Setting(enum.IntEnum):
    HEADER_TABLE_SIZE = 1
    MAX_CONCURRENT_STREAMS = 3
    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5
    MAX_HEADER_LIST_SIZE = 6


class Reason(enum.IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class ProtocolError(Exception):
    """The peer has broken a rule, and the connection cannot go on."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def frame_head(kind: int, flags: int, stream_id: int, length: int) -> bytes:
    return HEAD.pack(length << 8 | kind, flags, stream_id)


def frame(kind: int, flags: int, stream_id: int, payload: bytes) -> bytes:
    return frame_head(kind, flags, stream_id, len(payload)) + payload


def without_padding(payload: bytes) -> bytes:
    if not payload or payload[0] >= len(payload):
        raise ProtocolError(Reason.PROTOCOL_ERROR, "a frame's padding is longer than the frame")
    return payload[1 : len(payload) - payload[0]]


def number_in(payload: bytes) -> int:
    if len(payload) != 4:
        raise ProtocolError(Reason.FRAME_SIZE_ERROR, f"a frame has {len(payload)} bytes; expected 4")
    return int.from_bytes(payload) & STREAM_MASK


def encode_headers(headers: Iterable[tuple[str, str]]) -> bytes:
    """Give a block that uses no dynamic table, so it can be made once and sent on any connection."""
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*header) for header in headers], huffman=False)


def encode_quickly(headers: Iterable[tuple[str, str]]) -> bytes:
    """For a block that is sent only once, as a refusal's is. It is longer, since every name is spelt out."""
    return b"".join([b"\x10%s%s" % (_literal(name), _literal(value)) for name, value in headers])


def _literal(text: str) -> bytes:
    data = text.encode()
    return bytes(hpack.hpack.encode_integer(len(data), 7)) + data


class HeaderDecoder:
    """Clients repeat one block call after call. Until the dynamic table changes, it has the same meaning."""

    _MAX_REMEMBERED = 16

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._remembered: dict[bytes, Headers] = {}

    def decode(self, block: bytes) -> Headers:
        """The result is shared, and must not be changed."""
        if (headers := self._remembered.get(block)) is not None:
            return headers
        before = self._table()
        try:
            headers = dict(self._decoder.decode(block, raw=True))
        except hpack.HPACKError as error:
            raise ProtocolError(Reason.COMPRESSION_ERROR, str(error)) from None
        unchanged = self._table() == before
        if not unchanged or len(self._remembered) == self._MAX_REMEMBERED:
            self._remembered.clear()
        if unchanged:
            self._remembered[block] = headers
        return headers

    def _table(self) -> tuple[int, object]:
        table = self._decoder.header_table
        return table.maxsize, list(table.dynamic_entries)

"""Version 1 of the msgpack wire format, as docs/wire-format.md describes it. Nothing here does I/O.

Readers ignore elements past the end of a list that they know, so a field can be added without a new version.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from inferbus.protocol.messages import (
    DEFAULT_TIMEOUT_S,
    MAX_PARAMETERS,
    MAX_TENSORS,
    MAX_TIMEOUT_S,
    NO_COMPUTE,
    Compute,
    Parameters,
    Pins,
    Reply,
    Request,
)
from inferbus.protocol.segments import Key, Shared, Token
from inferbus.protocol.tensors import Tensor
from inferbus.protocol.traces import Trace, Visits
from inferbus.system.errors import Code, InferError, invalid

VERSION = 1
MAX_ENTRIES = 256  # requests or replies in one message

T = TypeVar("T")

_CODES = {code.value: code for code in Code}
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class MalformedError(Exception):
    """A message that is too broken to answer."""


class Envelope(Struct, array_like=True):
    version: int
    sender: Token  # names the sender's inbox, and the owner of its exported tensors
    entries: Annotated[list[Raw], Meta(max_length=MAX_ENTRIES)]  # read one by one, so that a bad one fails alone
    resent: bool = False  # a worker may have had these requests before


class Numbered(Struct, array_like=True):
    """How every entry begins. It is all there is to a cancellation."""

    number: int


class Credit(Numbered, array_like=True):
    taken: int


class RequestEntry(Numbered, array_like=True):
    inputs: Annotated[list[Tensor], Meta(max_length=MAX_TENSORS)]
    version: int | None = None
    outputs: Annotated[tuple[str, ...], Meta(max_length=MAX_TENSORS)] = ()
    id: str = ""
    parameters: Annotated[Parameters, Meta(max_length=MAX_PARAMETERS)] | None = None
    timeout_s: Annotated[float, Meta(ge=0, le=MAX_TIMEOUT_S)] = DEFAULT_TIMEOUT_S
    streamed: bool = False
    trace: Trace | None = None


class Failure(Struct, array_like=True):
    code: int
    message: str


class ReplyEntry(Numbered, array_like=True):
    error: Failure | None
    outputs: list[Tensor]
    version: int = 0
    loan: Key | None = None  # the key of the large outputs' `Export`, which the reader releases
    reserved: bool = False
    compute: Compute = NO_COMPUTE
    index: int = 0  # how many replies to this request came before
    final: bool = True
    bare: bool = False
    parameters: Annotated[Parameters, Meta(max_length=MAX_PARAMETERS)] | None = None
    visits: Visits | None = None
    called: Pins | None = None


class ChunkRequest(Struct, array_like=True):
    key: Key
    offset: Annotated[int, Meta(ge=0)]
    length: Annotated[int, Meta(ge=0)]


class Release(Struct, array_like=True):
    loan: Key
    reserved: bool = False


def _inline(value: Any) -> memoryview:
    if isinstance(value, Shared):
        return value.view()
    raise TypeError(f"a message cannot carry a {type(value).__name__}")


pack = msgspec.msgpack.Encoder(enc_hook=_inline).encode
_unpack_request = msgspec.msgpack.Decoder(RequestEntry).decode
_unpack_reply = msgspec.msgpack.Decoder(ReplyEntry).decode


def unpack(message: bytes | Raw, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(message, type=kind)
    except _DECODE_ERRORS as error:
        raise MalformedError(str(error)) from None


def pack_envelope(sender: str, entries: Sequence[bytes], resent: bool = False) -> bytes:
    return pack(Envelope(VERSION, sender, list(map(Raw, entries)), resent))


def in_groups(entries: Sequence[bytes], max_entries: int, max_bytes: int) -> Iterator[slice]:
    """Cut entries into runs that fit a message. One that is too large by itself travels alone."""
    if 0 < len(entries) <= max_entries and sum(map(len, entries)) <= max_bytes:
        yield slice(0, len(entries))
        return
    start = size = 0
    for index, length in enumerate(map(len, entries)):
        if index > start and (index - start == max_entries or size + length > max_bytes):
            yield slice(start, index)
            start, size = index, 0
        size += length
    if entries:
        yield slice(start, len(entries))


def pack_request(number: int, request: Request, inputs: list[Tensor]) -> bytes:
    """Pack a request, with `inputs` standing for its own once the large ones have been exported."""
    return pack(
        RequestEntry(
            number,
            inputs,
            request.version,
            request.outputs,
            request.id,
            request.parameters,
            request.timeout_s,
            request.streamed,
            request.trace,
        )
    )


def read_request(model: str, raw: Raw) -> tuple[int, Request | InferError]:
    """Give an entry's number, and its request or what is wrong with it."""
    try:
        entry = _unpack_request(raw)
    except _DECODE_ERRORS as error:
        expected = f"[{', '.join(RequestEntry.__struct_fields__)}]"
        return unpack(raw, Numbered).number, invalid(f"malformed request: {error}; expected {expected}")
    request = Request(
        model, entry.inputs, entry.version, entry.outputs, entry.id, entry.parameters, entry.timeout_s, entry.streamed
    )
    request.trace = entry.trace
    return entry.number, request


def pack_reply(number: int, reply: Reply, outputs: list[Tensor], loan: bytes | None, index: int = 0) -> bytes:
    failure = None if reply.error is None else Failure(reply.error.code, reply.error.message)
    return pack(
        ReplyEntry(
            number,
            failure,
            outputs,
            reply.version,
            loan,
            False,
            reply.compute,
            index,
            reply.final,
            reply.bare,
            reply.parameters,
            reply.visits,
            reply.called,
        )
    )


def read_reply(raw: Raw) -> tuple[ReplyEntry, Reply]:
    try:
        entry = _unpack_reply(raw)
    except _DECODE_ERRORS as error:
        entry = ReplyEntry(unpack(raw, Numbered).number, Failure(Code.INTERNAL, f"malformed reply: {error}"), [])
    failure = (
        None if entry.error is None else InferError(_CODES.get(entry.error.code, Code.UNKNOWN), entry.error.message)
    )
    return entry, Reply(
        entry.outputs,
        entry.version,
        entry.compute,
        failure,
        entry.final,
        entry.bare,
        entry.parameters,
        entry.visits,
        None,
        entry.called,
    )

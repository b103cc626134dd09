"""Version 1 of the msgpack wire format, as docs/wire-format.md describes it. Nothing here does I/O.

Readers ignore elements past the end of a list that they know, so a field can be added without a new version.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgpack

from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.memory.segments import Handle, Lease, Shared
from inferbus.messages import MAX_TENSORS, MAX_TIMEOUT_S, Compute, Reply, Request, checked_parameters
from inferbus.tensors import Tensor, checked_shape

VERSION = 1
MAX_ENTRIES = 256  # requests or replies in one message

_TOKEN = re.compile(r"[A-Za-z0-9_-]{1,64}")
_CODES = {code.value: code for code in Code}


class MalformedError(Exception):
    """A message that is too broken to answer."""


class Envelope(NamedTuple):
    version: int
    sender: str  # names the sender's inbox, and the owner of its loans
    entries: Sequence[Any]  # each is a list that starts with its request's number


class Answer(NamedTuple):
    reply: Reply
    inputs_free: bool  # nothing still reads the request's shared tensors


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value)
    return packed


def unpack(message: bytes) -> Any:
    try:
        return msgpack.unpackb(message, use_list=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise MalformedError(f"not msgpack: {error!r}") from None


def pack_envelope(sender: str, entries: Sequence[bytes]) -> bytes:
    # Entries are packed one by one, so that their sizes can decide how they are grouped.
    head = pack((VERSION, sender, ()))[:-1]
    return b"".join((head, b"\xdc", len(entries).to_bytes(2), *entries))


def unpack_envelope(message: bytes) -> Envelope:
    match unpack(message):
        case (int(version), str(sender), tuple(entries), *_) if _TOKEN.fullmatch(sender):
            if len(entries) <= MAX_ENTRIES and all(type(e) is tuple and e and type(e[0]) is int for e in entries):
                return Envelope(version, sender, entries)
    raise MalformedError(f"expected [version, sender, entries], with at most {MAX_ENTRIES} numbered entries")


def in_groups(entries: Sequence[bytes], max_entries: int, max_bytes: int) -> Iterator[slice]:
    """Cut entries into runs that fit a message. One that is too large by itself travels alone."""
    start = size = 0
    for index, entry in enumerate(entries):
        if index > start and (index - start == max_entries or size + len(entry) > max_bytes):
            yield slice(start, index)
            start, size = index, 0
        size += len(entry)
    if entries:
        yield slice(start, len(entries))


def pack_request(number: int, request: Request, inputs: Sequence[Tensor]) -> bytes:
    """Pack a request, with `inputs` standing for its own once the large ones have been lent."""
    tensors = [_tensor_fields(tensor) for tensor in inputs]
    timeout_ms = int(request.timeout_s * 1000)
    return pack((number, tensors, request.version, request.outputs, request.id, request.parameters, timeout_ms))


def read_request(model: str, entry: Sequence[Any], lease: Lease) -> Request:
    match entry:
        case (_, tuple(inputs), int() | None as version, tuple(outputs), str(id_), parameters, int(timeout_ms), *_):
            if len(inputs) > MAX_TENSORS or len(outputs) > MAX_TENSORS:
                raise invalid(f"the request names more than {MAX_TENSORS} inputs or outputs")
            if all(type(name) is str for name in outputs):
                return Request(
                    model,
                    [_read_tensor(fields, lease) for fields in inputs],
                    version,
                    outputs,
                    id_,
                    None if parameters is None else checked_parameters(parameters),
                    min(max(timeout_ms, 0) / 1000, MAX_TIMEOUT_S),
                )
    raise invalid("malformed request; expected [number, inputs, version, outputs, id, parameters, timeout_ms]")


def pack_reply(number: int, reply: Reply, outputs: Sequence[Tensor], loan: bytes | None, inputs_free: bool) -> bytes:
    error = reply.error and (reply.error.code, reply.error.message)
    tensors = [_tensor_fields(tensor) for tensor in outputs]
    return pack((number, error, tensors, reply.version, loan, inputs_free, reply.compute))


def loan_of(entry: Sequence[Any]) -> bytes | None:
    """The key by which the reader of a reply gives its large tensors back."""
    return entry[4] if len(entry) > 4 and type(entry[4]) is bytes else None


def read_reply(entry: Sequence[Any], lease: Lease) -> Answer:
    match entry:
        case (_, (int(code), str(message), *_), _, _, _, bool(inputs_free), *_):
            return Answer(Reply.failure(InferError(_CODES.get(code, Code.UNKNOWN), message)), inputs_free)
        case (_, None, tuple(outputs), int(version), _, bool(inputs_free), (int(), int(), int()) as compute, *_):
            tensors = [_read_tensor(fields, lease) for fields in outputs]
            return Answer(Reply(tensors, version, Compute(*compute)), inputs_free)
    raise InferError(Code.INTERNAL, "the worker sent a malformed reply")


def _tensor_fields(tensor: Tensor) -> tuple[object, ...]:
    data = tensor.data
    if isinstance(data, Handle):
        return tensor.name, tensor.datatype, tensor.shape, (data.owner, data.key, data.length)
    return tensor.name, tensor.datatype, tensor.shape, data.view() if isinstance(data, Shared) else data


def _read_tensor(fields: object, lease: Lease) -> Tensor:
    match fields:
        case (str(name), str(datatype), shape, bytes(data), *_):
            return Tensor(name, datatype, checked_shape(name, datatype, shape), data)
        case (str(name), str(datatype), shape, (str(owner), bytes(key), int(length), *_), *_):
            if _TOKEN.fullmatch(owner) and 0 < len(key) <= 64 and length > 0:
                return Tensor(name, datatype, checked_shape(name, datatype, shape), Handle(lease, owner, key, length))
    raise invalid(f"malformed tensor {quoted(fields)}; expected [name, datatype, shape, bytes or handle]")

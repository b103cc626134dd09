"""The outermost fields of a large protobuf message. The library would copy its tensors, and hold the GIL meanwhile."""

from collections.abc import Iterator
from typing import NamedTuple

from inferbus.protocol.messages import MAX_PARAMETERS, MAX_TENSORS
from inferbus.protocol.tensors import Buffer

# Their numbers in ModelInferRequest, ModelInferResponse and ModelStreamInferResponse.
MODEL_NAME, ID, RAW_INPUT = 1, 3, 7
RAW_OUTPUT = 6
INFER_RESPONSE = 2

_MAX_FIELDS = 3 * MAX_TENSORS + MAX_PARAMETERS + 3
_HAS_LENGTH = 2  # the wire type of every field in a request


class Field(NamedTuple):
    number: int
    start: int
    value_start: int
    end: int


def fields_of(message: Buffer) -> Iterator[Field]:
    """Stops early at anything unusual, which is then left to the library. The last may end past the message."""
    at = 0
    for _ in range(_MAX_FIELDS):
        if at + 1 >= len(message) or message[at] & 0x87 != _HAS_LENGTH:
            return
        start, length = at, 0
        for at in range(start + 1, min(start + 6, len(message))):
            length |= (message[at] & 0x7F) << 7 * (at - start - 1)
            if message[at] < 0x80:
                break
        else:
            return
        yield Field(message[start] >> 3, start, at + 1, at + 1 + length)
        at += 1 + length


def first_tensor_offset(begun: Buffer) -> int:
    return next((field.value_start for field in fields_of(begun) if field.number == RAW_INPUT), 0)


def field_head(number: int, length: int) -> bytes:
    head = bytearray([number << 3 | _HAS_LENGTH])
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length])

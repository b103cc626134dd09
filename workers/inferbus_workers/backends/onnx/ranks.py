"""Tells an ONNX input of unknown rank from a scalar, which the runtime reports alike.

A model's process has no protobuf library, and one would copy all the weights only to pass over them.
"""

import mmap
from collections.abc import Iterator

Span = tuple[int, int]  # where a message begins and ends

# The field numbers of onnx.proto.
_GRAPH, _INPUT, _NAME, _TYPE, _TENSOR_TYPE, _SHAPE = 7, 11, 1, 2, 1, 2
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def inputs_of_unknown_rank(file: str) -> set[str]:
    """For a file that the runtime has loaded. One in its own format is taken to have none, as by Triton."""
    with open(file, "rb") as source, mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[4:8] == b"ORTM":
            return set()
        return {
            data[start:end].decode()
            for value in _find(data, (0, len(data)), _GRAPH, _INPUT)
            if not any(_find(data, value, _TYPE, _TENSOR_TYPE, _SHAPE))
            for start, end in _find(data, value, _NAME)
        }


def _find(data: mmap.mmap, message: Span, field: int, *inner: int) -> Iterator[Span]:
    at, end = message
    while at < end:
        tag, at = _varint(data, at)
        if tag & 7 == _DELIMITED:
            length, start = _varint(data, at)
            at = start + length
            if tag >> 3 == field:
                yield from _find(data, (start, at), *inner) if inner else [(start, at)]
        else:
            at = _varint(data, at)[1] if tag & 7 == _VARINT else at + _FIXED_BYTES.get(tag & 7, 0)


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1

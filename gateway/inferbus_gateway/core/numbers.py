"""Between tensor bytes and lists of numbers. A number that the datatype cannot hold is refused."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from inferbus.protocol.arrays import DTYPES, exact_numbers
from inferbus.protocol.tensors import Shape, Tensor, check_declaration
from inferbus.system.errors import InferError, invalid, quoted

_FORMATS: dict[str, Any] = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "BF16": "f",
    "FP32": "f",
    "FP64": "d",
}
_BEYOND_MEMORYVIEW = frozenset(("BOOL", "FP16", "BF16"))
UNPACKABLE = (struct.error, OverflowError, TypeError, KeyError, InferError)


def pack_numbers(name: str, datatype: str, values: Sequence[Any]) -> bytes:
    packed = _packed(datatype, values)
    if packed is None:
        while len(values) > 1:
            first_half = values[: len(values) // 2]
            values = first_half if _packed(datatype, first_half) is None else values[len(first_half) :]
        culprit = values[0]
        raise invalid(f"input {quoted(name)} holds {quoted(culprit)}; {datatype} expects {_expected(datatype)}")
    return packed


@lru_cache(1024)
def packer_of(datatype: str, shape: Shape) -> Callable[..., bytes]:
    """A shortcut for a tensor's flat values. Where it raises one of `UNPACKABLE`, the long way finds out why."""
    if datatype in ("BOOL", "BF16"):
        raise KeyError(datatype)
    return struct.Struct(f"<{check_declaration('', datatype, shape)}{_FORMATS[datatype]}").pack


def unpack_numbers(tensor: Tensor) -> list[Any]:
    if type(tensor.data) is bytes and tensor.datatype not in _BEYOND_MEMORYVIEW:
        return memoryview(tensor.data).cast(_FORMATS[tensor.datatype]).tolist()
    values: list[Any] = np.frombuffer(tensor.view(), DTYPES[tensor.datatype]).tolist()
    return values


def _packed(datatype: str, values: Sequence[Any]) -> bytes | None:
    if datatype == "BOOL" and not all(value in (0, 1) for value in values):
        return None
    try:
        packed = struct.pack(f"<{len(values)}{_FORMATS[datatype]}", *values)
        return exact_numbers(np.frombuffer(packed, np.float32), datatype).tobytes() if datatype == "BF16" else packed
    except (struct.error, OverflowError, TypeError, ValueError):
        return None


def _expected(datatype: str) -> str:
    if datatype == "BOOL":
        return "true or false"
    if "INT" in datatype:
        limits = np.iinfo(DTYPES[datatype])
        return f"whole numbers from {limits.min} to {limits.max}"
    return "numbers within its range"

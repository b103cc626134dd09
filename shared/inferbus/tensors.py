"""Tensors as the server moves them: a name, a type, a shape and bytes that it does not interpret."""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from inferbus.datatypes import DATATYPES
from inferbus.errors import invalid, quoted
from inferbus.memory.segments import Handle, Shared

MAX_RANK = 32
MAX_EXTENT = 2**40  # for the product of a shape's dimensions other than zero

Buffer = bytes | memoryview
Shape = tuple[int, ...]

_LENGTH = struct.Struct("<I")


@dataclass(slots=True)
class Tensor:
    name: str
    datatype: str
    shape: Shape
    data: Buffer | Shared | Handle  # little-endian and row-major

    def view(self) -> Buffer:
        data = self.data
        if isinstance(data, Shared):
            return data.view()
        if isinstance(data, Handle):
            raise TypeError(f"tensor {self.name!r} has not been fetched")
        return data


def checked_shape(name: str, datatype: object, shape: object) -> Shape:
    """Check the type and shape that a caller declares for an input."""
    if type(datatype) is not str or datatype not in DATATYPES:
        raise invalid(f"input {quoted(name)} has datatype {quoted(datatype)}; expected one of {', '.join(DATATYPES)}")
    if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK:
        raise invalid(f"input {quoted(name)} has shape {quoted(shape)}; expected a list of at most {MAX_RANK} sizes")
    extent = 1
    for size in shape:
        if type(size) is not int or size < 0:
            raise invalid(f"input {quoted(name)} has shape {quoted(list(shape))}; expected whole numbers of 0 or more")
        extent *= size or 1
    if extent > MAX_EXTENT:
        raise invalid(f"input {quoted(name)} has shape {list(shape)}; expected at most {MAX_EXTENT} elements")
    return tuple(shape)


def check_size(tensor: Tensor) -> None:
    """Check that an input has the bytes its shape calls for. Strings are checked in full when they are split."""
    count, found = math.prod(tensor.shape), len(tensor.data)
    item_bytes = DATATYPES[tensor.datatype].item_bytes
    if found == count * item_bytes if item_bytes else found >= count * _LENGTH.size:
        return
    expected = count * item_bytes if item_bytes else f"at least {count * _LENGTH.size}"
    raise invalid(
        f"input {quoted(tensor.name)} has {found} bytes; "
        f"expected {expected} for {tensor.datatype} of shape {list(tensor.shape)}"
    )


def join_strings(values: Iterable[bytes]) -> bytes:
    return b"".join([part for value in values for part in (_LENGTH.pack(len(value)), value)])


def split_strings(tensor: Tensor) -> list[bytes]:
    data, count = tensor.view(), math.prod(tensor.shape)
    values: list[bytes] = []
    end = 0
    while len(values) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        values.append(bytes(data[start:end]))
    if len(values) != count or end != len(data):
        raise invalid(
            f"tensor {quoted(tensor.name)} has {len(data)} bytes that do not divide into the {count} strings of "
            f"shape {list(tensor.shape)}; expected each as a 4-byte little-endian length followed by its bytes"
        )
    return values

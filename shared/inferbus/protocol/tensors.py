"""Tensors as the server moves them: a name, a type, a shape and bytes that it does not interpret."""

import math
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from inferbus.protocol.datatypes import DATATYPES
from inferbus.protocol.segments import Handle, Lease, Shared
from inferbus.system.errors import invalid, quoted

MAX_RANK = 32
ALWAYS_INLINE_BYTES = 1024  # never sent as a handle, so a scheduler can read it
MAX_EXTENT = 2**40  # for the product of a shape's dimensions other than zero

Buffer = bytes | memoryview
Shape = tuple[int, ...]

_LENGTH = struct.Struct("<I")


if TYPE_CHECKING:
    Data = Buffer | Shared | Handle
else:
    Data = bytes | Handle  # all that a decoder can make


class Tensor(Struct, array_like=True):
    name: str
    datatype: str
    shape: Shape
    data: Data  # little-endian and row-major

    def __repr__(self) -> str:
        """Without the data, since the event loop logs the arguments of a callback that fails."""
        return f"Tensor({self.name!r}, {self.datatype!r}, {self.shape})"

    def view(self) -> Buffer:
        data = self.data
        if type(data) is bytes:
            return data
        if isinstance(data, Shared):
            return data.view()
        if isinstance(data, Handle):
            raise TypeError(f"tensor {self.name!r} has not been fetched")
        return data


def has_handles(tensors: Iterable[Tensor]) -> bool:
    for tensor in tensors:  # noqa: SIM110 (a generator costs more than the test, on every request)
        if type(tensor.data) is Handle:
            return True
    return False


def fit_inline(tensors: Iterable[Tensor], room_bytes: int) -> bool:
    """Whether all the data is at hand, and together less than `room_bytes`."""
    for tensor in tensors:
        if type(tensor.data) is Handle:
            return False
        room_bytes -= len(tensor.data)
    return room_bytes > 0


def attach_lease(tensors: Iterable[Tensor], lease: Lease) -> None:
    for tensor in tensors:
        if isinstance(tensor.data, Handle):
            tensor.data.lease = lease


def check_declaration(name: str, datatype: str, shape: Shape) -> int:
    """Check the type and shape that a caller declares for an input, and give its number of elements."""
    if datatype not in DATATYPES:
        raise invalid(f"input {quoted(name)} has datatype {quoted(datatype)}; expected one of {', '.join(DATATYPES)}")
    if len(shape) > MAX_RANK or (shape and min(shape) < 0):
        raise invalid(
            f"input {quoted(name)} has shape {quoted(list(shape))}; expected up to {MAX_RANK} sizes of 0 or more"
        )
    count = math.prod(shape)
    if (count or math.prod(filter(None, shape))) > MAX_EXTENT:
        raise invalid(f"input {quoted(name)} has shape {quoted(list(shape))}; expected at most {MAX_EXTENT} elements")
    return count


def check_size(name: str, datatype: str, shape: Shape, found: int) -> None:
    """Check that an input has the bytes its shape calls for. Strings are checked in full when they are split."""
    count, item_bytes = check_declaration(name, datatype, shape), DATATYPES[datatype].item_bytes
    if found == count * item_bytes if item_bytes else found >= count * _LENGTH.size:
        return
    expected = count * item_bytes if item_bytes else f"at least {count * _LENGTH.size}"
    raise invalid(f"input {quoted(name)} has {found} bytes; expected {expected} for {datatype} of shape {list(shape)}")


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

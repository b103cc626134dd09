"""Like requests that a worker handles as one, so that it works once for them all. No I/O.

A bundle's tensor has the shape that each member's has, and holds the data of them all in turn. The model still gets
each request by itself.
"""

from collections.abc import Sequence
from operator import attrgetter

from inferbus.protocol.tensors import Tensor

MAX_MEMBER_BYTES = 16 * 1024  # beyond this, joining costs more than it saves
MAX_ROW_S = 200e-6  # a slower model gains more from batches that are filled exactly

_KIND, _DATA = attrgetter("datatype", "shape"), attrgetter("data")
_AT_HAND = frozenset((bytes, memoryview))


def joined(tensors: Sequence[Tensor]) -> Tensor | None:
    """None unless they are small, alike and at hand."""
    first, parts = tensors[0], list(map(_DATA, tensors))
    if (size := len(first.data)) > MAX_MEMBER_BYTES:
        return None
    if len(set(map(_KIND, tensors))) > 1 or set(map(len, parts)) != {size} or not _AT_HAND.issuperset(map(type, parts)):
        return None
    return Tensor(first.name, first.datatype, first.shape, b"".join(parts))


def parted(tensor: Tensor, members: int) -> list[Tensor]:
    name, datatype, shape, data = tensor.name, tensor.datatype, tensor.shape, bytes(tensor.view())
    size = len(data) // members
    return [Tensor(name, datatype, shape, data[place * size : place * size + size]) for place in range(members)]

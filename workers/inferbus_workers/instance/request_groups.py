"""A request group is one or more like requests that travel as one `Request`, so that a worker works once for them all.

Its tensors have the shape that each request's has, and hold the data of them all in turn. Ensembles form groups. An
instance splits them, so a model still gets each request by itself. No I/O.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from inferbus.protocol.arrays import Array, from_array, to_array
from inferbus.protocol.messages import Request
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import InferError
from inferbus_workers.backends.base import Item

MAX_TENSOR_BYTES = 16 * 1024  # of one request; beyond this, joining costs more than it saves
MAX_ROW_S = 200e-6  # a slower model gains more from batches that are filled exactly

_KIND, _DATA = attrgetter("datatype", "shape"), attrgetter("data")
_AT_HAND = frozenset((bytes, memoryview))


def join(each: Sequence[list[Tensor]]) -> list[Tensor] | None:
    """A group's tensors from each request's. None unless those are small, alike and at hand."""
    tensors = list(filter(None, map(_join, zip(*each, strict=True))))
    return tensors if len(tensors) == len(each[0]) else None


def split(tensors: list[Tensor], count: int) -> list[list[Tensor]]:
    """Each request's tensors from a group's."""
    if count == 1:  # whose data may be large, or on another host
        return [tensors]
    if not tensors:
        return [[] for _ in range(count)]
    return list(map(list, zip(*[_split(tensor, count) for tensor in tensors], strict=True)))


def split_into_items(group: Request, cancelled: Callable[[], bool]) -> list[Item]:
    ids = group.id, *group.other_ids
    rows = group.rows // len(ids)
    items = [Item({}, group.outputs, rows, each, group.parameters, cancelled, None, group.number) for each in ids]
    for tensor in group.inputs:
        name = tensor.name
        arrays: Iterable[Array]
        if tensor.datatype == "BYTES":  # each by itself, so that one's lengths cannot reach into another's data
            arrays = map(to_array, _split(tensor, len(ids)))
        else:
            arrays = to_array(Tensor(name, tensor.datatype, (len(ids), *tensor.shape), tensor.data))
        for item, array in zip(items, arrays, strict=True):
            item.inputs[name] = array
    return items


def join_answers(wanted: Sequence[str], answers: Sequence[Any]) -> list[Tensor] | None:
    """None unless each has every output, and they can be joined."""
    tensors = []
    for name in wanted:
        try:
            tensor = _join([from_array(name, answer[name]) for answer in answers])
        except (KeyError, TypeError, InferError):  # an output is missing, an answer is an error, or it cannot be sent
            return None
        if tensor is None:
            return None
        tensors.append(tensor)
    return tensors if wanted or all(isinstance(answer, dict) for answer in answers) else None


def _join(tensors: Sequence[Tensor]) -> Tensor | None:
    first, parts = tensors[0], list(map(_DATA, tensors))
    if (size := len(first.data)) > MAX_TENSOR_BYTES:
        return None
    if len(set(map(_KIND, tensors))) > 1 or set(map(len, parts)) != {size} or not _AT_HAND.issuperset(map(type, parts)):
        return None
    return Tensor(first.name, first.datatype, first.shape, b"".join(parts))


def _split(tensor: Tensor, count: int) -> list[Tensor]:
    name, datatype, shape, data = tensor.name, tensor.datatype, tensor.shape, bytes(tensor.view())
    size = len(data) // count
    return [Tensor(name, datatype, shape, data[place * size : place * size + size]) for place in range(count)]

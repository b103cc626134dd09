"""The little that is copied from a sampled request while its memory is still at hand."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from inferbus.protocol.arrays import DTYPES, Array
from inferbus.protocol.segments import Handle
from inferbus.protocol.tensors import Tensor

MAX_TENSORS = 16  # on each side
MAX_VALUES = 4096
MAX_TEXT_BYTES = 16 * 1024

Side = Literal["input", "output"]


class Excerpt(NamedTuple):
    side: Side
    name: str
    size: int  # how many elements a row has
    data: Array | bytes  # evenly spaced values of one row, or the start of a tensor of strings


def excerpts(side: Side, tensors: Iterable[Tensor], is_batched: bool, place: float) -> Iterator[Excerpt]:
    """`place`, from 0 to 1, picks the row. Only one, since a request's rows are often alike."""
    for tensor in itertools.islice(tensors, MAX_TENSORS):
        if isinstance(tensor.data, Handle):  # an ensemble passes it on unread
            continue
        rows = max(1, tensor.shape[0]) if is_batched and tensor.shape else 1
        size = math.prod(tensor.shape) // rows
        if tensor.datatype == "BYTES":
            yield Excerpt(side, tensor.name, size, bytes(tensor.view()[:MAX_TEXT_BYTES]))
        else:
            start, step = int(place * rows) * size, (size // MAX_VALUES + 1) | 1 if size > MAX_VALUES else 1
            values = np.frombuffer(tensor.view(), DTYPES[tensor.datatype])
            yield Excerpt(side, tensor.name, size, values[start : start + size : step].copy())

"""Tensors as the text of Triton's trace files, within what a reply can carry."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from inferbus.protocol.arrays import DTYPES
from inferbus.protocol.segments import Handle
from inferbus.protocol.tensors import Tensor, split_strings
from inferbus.protocol.traces import MAX_ID_CHARS, TracedTensor, Visit
from inferbus.system.errors import InferError

MAX_VALUES = 4096  # of a tensor
MAX_TEXT_BYTES = 32 * 1024
MAX_TENSORS = 64  # of a request, or of its responses
MAX_CARRIED_BYTES = 256 * 1024

_OVERHEAD_BYTES = 400


def traced(activity: str, tensors: Iterable[Tensor]) -> Iterator[TracedTensor]:
    for tensor in itertools.islice(tensors, MAX_TENSORS):
        try:
            text, is_whole = _as_text(tensor)
        except (InferError, KeyError, ValueError):  # it has yet to be checked, and will be refused
            continue
        yield TracedTensor(activity, tensor.name[:MAX_ID_CHARS], tensor.datatype, tensor.shape[:32], text, is_whole)


def trim(visits: Iterable[Visit]) -> None:
    """Once the room is used up, tensors lose their data; at half as much again, they are left out."""
    room = MAX_CARRIED_BYTES
    for visit in visits:
        for index, tensor in enumerate(visit.tensors):
            if (size := len(tensor.text.encode())) > room:
                tensor.text, tensor.is_whole, size = "", False, 0
            room -= size + _OVERHEAD_BYTES
            if room < -MAX_CARRIED_BYTES // 2:
                del visit.tensors[index:]
                break


def _as_text(tensor: Tensor) -> tuple[str, bool]:
    if isinstance(tensor.data, Handle):
        return "", False
    if tensor.datatype == "BYTES":
        if len(tensor.data) > MAX_TEXT_BYTES:
            return "", False
        return ",".join(f'"{value.decode(errors="replace")}"' for value in split_strings(tensor)), True
    values = np.frombuffer(tensor.view(), DTYPES[tensor.datatype])
    shown = values[:MAX_VALUES]
    texts = map(str, map(int, shown.tolist())) if shown.dtype.kind in "biu" else map("{:g}".format, shown.tolist())
    return ",".join(texts), len(values) <= MAX_VALUES

"""Triton's classification extension: an output's highest scores, as "score:index:label"."""

import math
from collections.abc import Sequence

import numpy as np

from inferbus.protocol.arrays import to_array
from inferbus.protocol.tensors import Tensor, join_strings
from inferbus.system.errors import invalid, quoted

MAX_CLASSES = 1_000_000  # in one output, over all its rows

_SCORES_PER_CLASS = 8  # that can be sorted in the time that one class takes to write


def checked_class_count(output: str, count: object) -> int:
    if type(count) is not int or count < 0:
        raise invalid(f"output {quoted(output)} asks for {quoted(count)} classes; expected a whole number")
    return count


def work_of(tensor: Tensor, count: int, batched: bool) -> int:
    """As the bytes of JSON that take about as long to parse."""
    scores = math.prod(tensor.shape)
    return 2 * (scores + _SCORES_PER_CLASS * min(scores, count * math.prod(tensor.shape[:1] if batched else ())))


def classify(tensor: Tensor, count: int, labels: Sequence[str], batched: bool) -> Tensor:
    if tensor.datatype == "BYTES":
        raise invalid(f"output {quoted(tensor.name)} has datatype BYTES; classification expects numbers")
    batch = tensor.shape[:1] if batched else ()
    rows = to_array(tensor).reshape(math.prod(batch), math.prod(tensor.shape[len(batch) :]))
    count = min(count, rows.shape[1])
    if len(rows) * count > MAX_CLASSES:
        raise invalid(f"output {quoted(tensor.name)} asks for {len(rows) * count} classes; the limit is {MAX_CLASSES}")
    whole = rows.dtype.kind in "biu"
    rows = rows if whole else rows.astype(np.float64)
    # Inverting bits, unlike negating, also reverses the order of unsigned numbers.
    order = np.argsort(~rows if whole else -rows, axis=1, kind="stable")[:, :count]
    entries = []
    for score, index in zip(np.take_along_axis(rows, order, 1).ravel().tolist(), order.ravel().tolist(), strict=True):
        label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
        entries.append(f"{score:{'d' if whole else 'f'}}:{index}{label}".encode())
    return Tensor(tensor.name, "BYTES", (*batch, count), join_strings(entries))

"""Compares a shadow version's answers with those of the live one."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from inferbus.protocol import counters
from inferbus.protocol.arrays import DTYPES
from inferbus.protocol.messages import Reply
from inferbus.protocol.segments import Handle
from inferbus.protocol.tensors import Shape, Tensor
from inferbus_workers.telemetry.drift.excerpts import MAX_TENSORS
from inferbus_workers.telemetry.statistics import Statistics

MAX_PER_S = 100
MAX_BYTES = 64 * 1024  # of each output
TOLERANCE = 1e-3  # of an output's largest value; another batch size or device changes less
HALF_TOLERANCE = 2e-2  # for 16-bit floats

_TOLERANCES = {"FP64": TOLERANCE, "FP32": TOLERANCE, "FP16": HALF_TOLERANCE, "BF16": HALF_TOLERANCE}


class Beginning(NamedTuple):
    datatype: str
    shape: Shape
    data: bytes


Answer = dict[str, Beginning]


class Comparer:
    def __init__(self, statistics: Statistics, clock: Callable[[], float] = time.monotonic) -> None:
        self._statistics, self._clock = statistics, clock
        self._second = self._begun = 0

    def begin(self) -> "Pair | None":
        if (second := int(self._clock())) != self._second:
            self._second, self._begun = second, 0
        self._begun += 1
        return Pair(self._statistics) if self._begun <= MAX_PER_S else None


class Pair:
    """Is shown both replies to one request, in either order."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._answers: list[Answer] = []

    def keep(self, reply: Reply) -> None:
        """Before the reply goes, since its memory may then be used again."""
        if reply.error is None and (answer := answer_of(reply.outputs)):
            self._answers.append(answer)

    def settle(self) -> None:
        """After the reply has gone, so that its caller does not wait."""
        if len(self._answers) == 2:
            for name, amount in compare(self._answers.pop(), self._answers.pop()).items():
                self._statistics.count(name, amount)


def answer_of(outputs: Iterable[Tensor]) -> Answer:
    return {
        each.name: Beginning(
            each.datatype, each.shape, b"" if isinstance(each.data, Handle) else bytes(each.view()[:MAX_BYTES])
        )
        for each in itertools.islice(sorted(outputs, key=lambda each: each.name), MAX_TENSORS)
    }


def compare(one: Answer, other: Answer) -> Counter[str]:
    """Only outputs that both versions have are compared. With none, they differ."""
    pairs = [(one[name], other[name]) for name in one.keys() & other.keys()]
    read = [(a, b) for a, b in pairs if (a.data and b.data) or a[:2] != b[:2] or 0 in a.shape]
    if pairs and not read:
        return Counter()
    gaps = [_gap(*pair) for pair in read] or [(1.0, True)]
    tops = [same for pair in read if (same := _same_top_classes(*pair)) is not None]
    return +Counter(
        {
            counters.SHADOW_COMPARED: 1,
            counters.SHADOW_DIFFERED: int(any(differs for _, differs in gaps)),
            counters.SHADOW_GAP_PPM: round(max(gap for gap, _ in gaps) * 1e6),
            counters.SHADOW_TOP_DIFFERED: int(not all(tops)),
        }
    )


def _gap(one: Beginning, other: Beginning) -> tuple[float, bool]:
    """The largest difference as a share of the largest value, at most 1; and whether that counts."""
    if one == other:
        return 0, False
    if one[:2] != other[:2] or one.datatype not in _TOLERANCES:
        return 1, True
    a, b = (np.frombuffer(each.data, DTYPES[each.datatype]).astype(np.float64) for each in (one, other))
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return 1, True
    a, b = a[finite], b[finite]
    scale = max(np.abs(a).max(initial=0), np.abs(b).max(initial=0)) or 1
    gap = min(1.0, float(np.abs(a / scale - b / scale).max(initial=0)))
    return gap, gap > _TOLERANCES[one.datatype]


def _same_top_classes(one: Beginning, other: Beginning) -> bool | None:
    """Along the last dimension. None where that has no meaning, or not one whole row was kept."""
    if one[:2] != other[:2] or one.datatype not in _TOLERANCES or not one.shape or one.shape[-1] < 2:
        return None
    classes, dtype = one.shape[-1], DTYPES[one.datatype]
    if not (rows := len(one.data) // dtype.itemsize // classes):
        return None
    a, b = (np.frombuffer(each.data, dtype, rows * classes).reshape(rows, classes) for each in (one, other))
    return bool((a.argmax(axis=1) == b.argmax(axis=1)).all())

"""How far a converted model's answers are from the original's, and how long each takes."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from inferbus.protocol.arrays import Array
from inferbus_workers.backends.base import Arrays
from inferbus_workers.tools.optimize.job import OutputError, Timing

TIMING_S = 1.5
LEAST_ROUNDS, MOST_ROUNDS = 3, 200


def output_errors(expected: Sequence[Arrays], found: Sequence[Arrays]) -> list[OutputError]:
    return [
        _output_error(name, [(old[name], new[name]) for old, new in zip(expected, found, strict=True)])
        for name in expected[0]
    ]


def time_both(
    original: Callable[[Arrays], object], converted: Callable[[Arrays], object], inputs: Arrays, rows: int
) -> Timing:
    """They take turns, so that whatever else the machine does slows both alike."""
    times: tuple[list[float], list[float]] = ([], [])
    ends_at = time.perf_counter() + TIMING_S
    while len(times[0]) <= LEAST_ROUNDS or (len(times[0]) <= MOST_ROUNDS and time.perf_counter() < ends_at):
        for run, taken in zip((original, converted), times, strict=True):
            began = time.perf_counter()
            run(inputs)
            taken.append(time.perf_counter() - began)
    return Timing(rows, *(1000 * statistics.median(taken[1:]) for taken in times))


def _output_error(name: str, pairs: list[tuple[Array, Array]]) -> OutputError:
    if pairs[0][0].dtype.kind in "biuOSU":
        sizes = [max(old.size, new.size) for old, new in pairs]
        wrong = [size if a.shape != b.shape else int(np.sum(a != b)) for size, (a, b) in zip(sizes, pairs, strict=True)]
        return OutputError(name, _ratio(sum(wrong), sum(sizes)), max(map(_ratio, wrong, sizes)), None)
    noises, signals = zip(*(_energies(old, new) for old, new in pairs), strict=True)
    worst = max(map(_ratio, noises, signals))
    return OutputError(name, math.sqrt(_ratio(sum(noises), sum(signals))), math.sqrt(worst), _same_top_class(pairs))


def _energies(old: Array, new: Array) -> tuple[float, float]:
    """The sums of squares of the difference, and of the original."""
    old, new = old.astype(np.float64), new.astype(np.float64)
    finite = np.isfinite(old)
    signal = float(np.sum(old[finite] ** 2))
    if old.shape != new.shape:  # as when a detector finds another number of boxes; all of that sample is wrong
        return signal or float(np.sum(np.nan_to_num(new) ** 2)), signal
    if not (np.isfinite(new[finite]).all() and np.array_equal(old[~finite], new[~finite], equal_nan=True)):
        return math.inf, signal
    return float(np.sum((new[finite] - old[finite]) ** 2)), signal


def _same_top_class(pairs: list[tuple[Array, Array]]) -> float | None:
    if not all(old.shape == new.shape and old.ndim == 2 and old.shape[1] > 1 and len(old) for old, new in pairs):
        return None
    return float(np.mean(np.concatenate([old.argmax(1) == new.argmax(1) for old, new in pairs])))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0

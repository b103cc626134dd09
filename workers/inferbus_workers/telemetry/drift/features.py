"""Boils an excerpt down to a few numbers, whose distributions are what is compared."""

import random
import zlib
from collections.abc import Iterator
from functools import cache

import numpy as np

from inferbus.protocol.arrays import Array
from inferbus_workers.telemetry.drift.excerpts import MAX_VALUES, Excerpt

MAX_COLUMNS = 32  # a row of up to this many numbers is watched number by number
DIRECTIONS = 16
BUCKETS = 64
CATEGORIES = ("top class", "value", "words")  # the features that have no order

_HUGE = float(np.finfo(np.float32).max)


def features_of(excerpt: Excerpt, is_fixed: bool, chance: random.Random) -> dict[str, float]:
    """`is_fixed` says that every row has the same shape. What is not a number counts as the largest one."""
    data, found = excerpt.data, {} if is_fixed else {"size": float(excerpt.size)}
    with np.errstate(all="ignore"):
        if isinstance(data, bytes):
            found |= _of_strings(data, chance)
        elif data.size:
            found |= _of_numbers(data, is_fixed and excerpt.size == data.size, chance)
    return {name: max(value, -_HUGE) if value < _HUGE else _HUGE for name, value in found.items()}


def _of_numbers(data: Array, has_columns: bool, chance: random.Random) -> Iterator[tuple[str, float]]:
    values = data.astype(np.float64)
    if has_columns and len(values) > 1:
        yield "top class", int(values.argmax()) % BUCKETS
    if has_columns and len(values) <= MAX_COLUMNS:
        yield from ((f"element {index}", value) for index, value in enumerate(values.tolist()))
        return
    yield from (("mean", values.mean()), ("spread", values.std()), ("least", values.min()), ("most", values.max()))
    yield "any element", values[chance.randrange(len(values))]
    if has_columns:  # an embedding's mean and spread hardly change, wherever it points
        along = (_directions()[:, : len(values)] * values).sum(axis=1)
        yield from ((f"direction {index}", value) for index, value in enumerate(along.tolist()))


def _of_strings(data: bytes, chance: random.Random) -> Iterator[tuple[str, float]]:
    strings, at = list[tuple[int, bytes]](), 0
    while at + 4 <= len(data) and len(strings) < 256:
        length = int.from_bytes(data[at : at + 4], "little")
        strings.append((length, data[at + 4 : at + 4 + length]))
        at += 4 + length
    if not strings:
        return
    length, text = chance.choice(strings)
    yield from (("length", length), ("value", zlib.crc32(text) % BUCKETS))
    if words := text.lower().split():
        codes = np.frombuffer(text, np.uint8)
        yield "words", zlib.crc32(chance.choice(words)) % BUCKETS
        yield "word length", sum(map(len, words)) / len(words)
        yield "share of digits", float(((codes >= ord("0")) & (codes <= ord("9"))).mean())
        yield "share beyond ASCII", float((codes > 127).mean())


@cache
def _directions() -> Array:
    """The same in every worker and release: NumPy never changes this generator."""
    return np.random.RandomState(1).choice([-1.0, 1.0], (DIRECTIONS, MAX_VALUES))

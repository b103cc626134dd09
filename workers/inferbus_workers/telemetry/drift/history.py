"""A version's baseline and its recent samples, as the registry stores them for the whole fleet. No I/O here."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, Self

import msgspec
import numpy as np
from msgspec import Struct, field

from inferbus.protocol.arrays import Array
from inferbus.registry.drift import TensorDrift, VersionDrift
from inferbus_workers.parameters.drift import MIN_WINDOW
from inferbus_workers.telemetry.drift.excerpts import Side
from inferbus_workers.telemetry.drift.features import BUCKETS, CATEGORIES

MAX_FEATURES = 256  # in one sample
SLICES = 10  # the window moves on by one of these at a time
FALSE_ALARMS = 0.001  # how often chance may lift any of a model's scores above 0

Feature = tuple[Side, str, str]  # and the tensor's name, then its own
Sample = Mapping[Feature, float]

_FLOATS = np.dtype("<f4")


class Slice(Struct, array_like=True):
    """Each feature's values are stored sorted, which parts them from the others of their request."""

    samples: int = 0
    values: dict[Feature, bytes] = field(default_factory=dict)

    def add(self, sample: Sample) -> None:
        self.samples += 1
        for feature, value in sample.items():
            if feature in self.values or len(self.values) < MAX_FEATURES:
                self.values[feature] = self.values.get(feature, b"") + np.array(value, _FLOATS).tobytes()

    def sort(self) -> None:
        self.values = {feature: np.sort(_floats(data)).tobytes() for feature, data in self.values.items()}


class History(Struct):
    format: Literal[1]
    since_ns: int
    baseline: Slice = field(default_factory=Slice)
    recent: list[Slice] = field(default_factory=list)

    @classmethod
    def unpack(cls, packed: bytes) -> Self | None:
        try:
            return msgspec.msgpack.decode(packed, type=cls)
        except msgspec.DecodeError:
            return None

    def pack(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def add(self, samples: Iterable[Sample], window: int) -> None:
        for sample in samples:
            if self.baseline.samples < window and not self.recent:
                self.baseline.add(sample)
                continue
            if not self.recent or self.recent[-1].samples >= window / SLICES:
                self.recent = [*self.recent[1 - SLICES :], Slice()]
            self.recent[-1].add(sample)
        for each in (self.baseline, *self.recent):
            each.sort()

    def findings(self, window: int) -> VersionDrift:
        worst: dict[tuple[str, str], TensorDrift] = {}
        for found in sorted(self._compare(), key=lambda found: -found.score):
            worst.setdefault((found.side, found.tensor), found)
        return VersionDrift(
            window=window,
            baseline_samples=self.baseline.samples,
            recent_samples=sum(each.samples for each in self.recent),
            updated_ns=time.time_ns(),
            tensors=[worst[key] for key in sorted(worst)],
        )

    def _compare(self) -> Iterator[TensorDrift]:
        for feature, data in self.baseline.values.items():
            (side, tensor, name), before = feature, _floats(data)
            if not len(now := _floats(b"".join(each.values.get(feature, b"") for each in self.recent))):
                continue
            measure = _score_of_categories if name in CATEGORIES else _score_of_numbers
            score = measure(before, now, len(self.baseline.values))
            found = TensorDrift(side=side, tensor=tensor, score=round(score, 4), feature=name)
            # The median of a few samples would show one caller's value to every reader.
            if name not in CATEGORIES and min(len(before), len(now)) >= MIN_WINDOW:
                found.baseline, found.recent = (float(f"{np.sort(x)[len(x) // 2]:.6g}") for x in (before, now))
            yield found


def _floats(data: bytes) -> Array:
    return np.frombuffer(data, _FLOATS)


def _score_of_numbers(baseline: Array, recent: Array, features: int) -> float:
    """The Kolmogorov-Smirnov distance, less its critical value: 0 for no drift, and near 1 for total drift."""
    baseline, recent = np.sort(baseline), np.sort(recent)
    both = np.concatenate([baseline, recent])
    below = [np.searchsorted(each, both, "right") / len(each) for each in (baseline, recent)]
    return max(0.0, float(np.abs(below[0] - below[1]).max()) - _allowance(baseline, recent, features))


def _score_of_categories(baseline: Array, recent: Array, features: int) -> float:
    """The total variation distance, less what is expected of it and McDiarmid's bound on the excess."""
    counts = [np.bincount(each.astype(np.int64), minlength=BUCKETS) for each in (baseline, recent)]
    distance = np.abs(counts[0] / len(baseline) - counts[1] / len(recent)).sum() / 2
    pooled = (counts[0] + counts[1]) / (len(baseline) + len(recent))
    expected = np.sqrt(pooled * (1 - pooled) * _variance(baseline, recent) / (2 * math.pi)).sum()
    return max(0.0, float(distance - expected) - _allowance(baseline, recent, features))


def _variance(baseline: Array, recent: Array) -> float:
    return 1 / len(baseline) + 1 / len(recent)


def _allowance(baseline: Array, recent: Array, features: int) -> float:
    return math.sqrt(math.log(2 * features / FALSE_ALARMS) / 2 * _variance(baseline, recent))

"""How far two samples are apart, beyond what chance explains: 0 for not at all, and near 1 for wholly."""

import math

import numpy as np

from inferbus.protocol.arrays import Array
from inferbus_workers.telemetry.drift.features import BUCKETS

FALSE_ALARMS = 0.001  # how often chance may lift any of a model's scores above 0


def of_numbers(baseline: Array, recent: Array, features: int) -> float:
    """The Kolmogorov-Smirnov distance, less its critical value."""
    baseline, recent = np.sort(baseline), np.sort(recent)
    both = np.concatenate([baseline, recent])
    below = [np.searchsorted(each, both, "right") / len(each) for each in (baseline, recent)]
    return max(0.0, float(np.abs(below[0] - below[1]).max()) - _allowance(baseline, recent, features))


def of_categories(baseline: Array, recent: Array, features: int) -> float:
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

"""Turns counters that only grow into those of the last minute. No I/O, and it is told the time."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from inferbus.registry.records import Counts
from inferbus_gateway.core.statistics import VersionCounts

WINDOW_S = 60
READ_EVERY_S = 10

Key = tuple[str, int]  # a model and a version


class Reading(NamedTuple):
    at_s: float
    counts: Counts
    configs: Mapping[Key, dict[str, Any]]  # of the versions that are served


class Recent(NamedTuple):
    secs: float
    counts: VersionCounts


class Window:
    def __init__(self) -> None:
        self._readings = collections.deque[Reading]()

    def keep(self, reading: Reading) -> None:
        readings = self._readings
        readings.append(reading)
        while len(readings) > 1 and readings[1].at_s <= reading.at_s - WINDOW_S:
            readings.popleft()

    def until(self, now: Reading) -> dict[Key, Recent]:
        """What a version did under an earlier config is left out, so that a fix is not blamed for it."""
        starts = {key: self._start_for(key, now) for key in now.configs}
        recent = {key: Recent(now.at_s - start.at_s, collections.Counter()) for key, start in starts.items()}
        for counter, value in now.counts.items():
            key = counter.model, counter.version
            if key in starts and (gained := value - starts[key].counts.get(counter, 0)) > 0:
                recent[key].counts[counter.name] = gained
        return recent

    def _start_for(self, key: Key, now: Reading) -> Reading:
        start, config = now, now.configs[key]
        for reading in reversed(self._readings):
            if reading.configs.get(key, config) != config:
                break
            start = reading
        return start

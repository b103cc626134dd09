"""The metrics that Python models keep. Instances that name the same series share it, as in Triton."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from inferbus.registry.records import CustomMetric
from inferbus.system.errors import invalid, quoted

MAX_SERIES = 100_000

_AS_LIST = TypeAdapter(list[CustomMetric])


@dataclass
class _Series:
    key: object
    metric: CustomMetric
    owners: set[object] = field(default_factory=set)


class CustomMetrics:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._numbers = itertools.count()
        self._series: dict[int, _Series] = {}
        self._by_key: dict[object, int] = {}
        self._families: dict[str, CustomMetric] = {}

    def open(self, definition: str, owner: object) -> int:
        metric = CustomMetric.model_validate_json(definition)
        if (kind := self._families.get(metric.name, metric).kind) != metric.kind:
            raise invalid(f"metric {quoted(metric.name)} is already a {kind}; give this {metric.kind} another name")
        key = metric.name, frozenset(metric.labels.items())
        if key not in self._by_key:
            if len(self._series) >= MAX_SERIES:
                raise invalid(f"this worker's models have {MAX_SERIES} metric series, the limit; use fewer labels")
            metric.counts = [0] * (len(metric.bounds) + 1) if metric.kind == "histogram" else []
            self._by_key[key] = next(self._numbers)
            self._series[self._by_key[key]], self._families[metric.name] = _Series(key, metric), metric
            self._on_change()
        self._series[self._by_key[key]].owners.add(owner)
        return self._by_key[key]

    def update(self, number: int, action: str, value: float) -> None:
        metric = self._series[number].metric
        metric.value = value if action == "set" else metric.value + value
        for index in range(len(metric.counts)):
            metric.counts[index] += index == len(metric.bounds) or value <= metric.bounds[index]
        self._on_change()

    def read(self, number: int) -> float:
        return self._series[number].metric.value

    def close(self, owner: object) -> None:
        for series in self._series.values():
            series.owners.discard(owner)
        self._series = {number: series for number, series in self._series.items() if series.owners}
        self._by_key = {series.key: number for number, series in self._series.items()}
        self._families = {series.metric.name: series.metric for series in self._series.values()}
        self._on_change()

    def as_json(self) -> str:
        return _AS_LIST.dump_json([series.metric for series in self._series.values()]).decode()

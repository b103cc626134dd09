"""The metrics that Python models keep, added up over the workers, and those of the workers' GPUs."""

import math
from collections.abc import Collection, Iterable

from prometheus_client import Metric
from pydantic import TypeAdapter

from inferbus.registry.records import GPU_METRICS, CustomMetric
from inferbus_gateway.metrics.series import add_histogram, family_of

_AS_LIST = TypeAdapter(list[CustomMetric])


def custom_families(reports: Iterable[str], taken: Collection[str]) -> list[Metric]:
    """A name or a kind that clashes is left out, because Prometheus would refuse the whole page."""
    families: dict[str, Metric] = {}
    for metric in _summed(each for report in reports for each in _AS_LIST.validate_json(report)):
        family = families.setdefault(metric.name, family_of(metric.name, metric.description, metric.kind))
        if family.type == metric.kind == "histogram":
            add_histogram(family, metric.labels, [*metric.bounds, math.inf], metric.counts, metric.value)
        elif family.type == metric.kind:
            family.add_sample(metric.name, metric.labels, metric.value)
    return [family for name, family in families.items() if name not in taken]


def _summed(metrics: Iterable[CustomMetric]) -> Iterable[CustomMetric]:
    sums: dict[object, CustomMetric] = {}
    for metric in metrics:
        first = sums.setdefault((metric.name, frozenset(metric.labels.items())), metric)
        if metric.name in GPU_METRICS:
            first.value = max(first.value, metric.value)
        elif first is not metric and (first.kind, first.bounds) == (metric.kind, metric.bounds):
            first.value += metric.value
            first.counts = [one + other for one, other in zip(first.counts, metric.counts, strict=True)]
    return sums.values()

"""Writes a page of metrics in Prometheus's text format."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest

from inferbus_gateway.core import statistics
from inferbus_gateway.core.descriptions import Descriptions, is_decoupled
from inferbus_gateway.metrics.custom_families import custom_families
from inferbus_gateway.metrics.inferbus_families import drift_families, own_families, queue_families, usage_families
from inferbus_gateway.metrics.latencies import Summaries, first_response_family
from inferbus_gateway.metrics.process_stats import ProcessStats
from inferbus_gateway.metrics.reading import FleetReading, MetricsOptions
from inferbus_gateway.metrics.series import Series, family_of
from inferbus_gateway.metrics.triton_families import host_families, model_families, pending_family


class Writer:
    def __init__(self, descriptions: Descriptions, options: MetricsOptions) -> None:
        self._descriptions = descriptions
        self._options = options
        self._summaries = Summaries(options.quantiles, time.monotonic)

    def write(self, stats: ProcessStats, fleet: FleetReading | None) -> bytes:
        """`fleet` is none where another gateway exports it."""
        families = [*(host_families() if self._options.host else ()), *usage_families(stats)]
        refuses = float(bool(self._descriptions.registry.refusal))
        families.append(
            family_of("inferbus_redis_refuses_writes", "Whether Redis refuses writes", "gauge", [({}, refuses)])
        )
        if fleet is not None:
            families += [*self._version_families(fleet), *queue_families(fleet, stats.wants_a_worker)]
            families += custom_families(fleet.custom, taken={family.name for family in families})
        return _exposition(families)

    def _version_families(self, fleet: FleetReading) -> Iterator[Metric]:
        catalog, counts = self._descriptions.registry.catalog, statistics.by_version(fleet.counts)
        series = [
            Series(name, number, catalog.models[name].versions[number], counts[name, number])
            for name, number in self._descriptions.served_versions()
        ]
        yield from model_families(series, self._options.counter_latencies)
        if self._options.quantiles:
            yield from self._summaries.families(series)
        if self._options.histogram_latencies:
            yield first_response_family([each for each in series if is_decoupled(each.record.config)])
        yield pending_family(series, catalog.models, fleet.depths)
        yield from own_families(series, catalog)
        yield from drift_families(series, fleet.drifts)


@dataclass
class _Families:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _exposition(families: list[Metric]) -> bytes:
    """The library would add _total to the name of a counter, and dashboards know these without it."""
    counter_names = {family.name.encode() for family in families if family.type == "counter"}
    for family in families:
        family.type = family.type.replace("counter", "gauge")
    return re.sub(
        rb"(?m)^(# TYPE (\S+)) gauge$",
        lambda line: line[1] + b" counter" if line[2] in counter_names else line[0],
        generate_latest(_Families([family for family in families if family.samples])),
    )

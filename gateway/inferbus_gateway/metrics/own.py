"""What Triton does not report: latency and batch size as histograms, redeliveries, restarts, and the fleet's state."""

import math
from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from inferbus.protocol import counters
from inferbus.registry.catalog import Catalog, ready_versions
from inferbus_gateway.core import statistics
from inferbus_gateway.metrics.latencies import total_ns
from inferbus_gateway.metrics.series import Labels, Series, add_histogram, family_of

SECONDS_BOUNDS = (*(counters.TICK_NS * 2**index / 1e9 for index in range(3, 23)), math.inf)  # 125 us to 66 s
ROWS_BOUNDS = (*(2**index for index in range(11)), math.inf)


def own_families(series: Sequence[Series], catalog: Catalog) -> Iterator[Metric]:
    stages = family_of("inferbus_stage_duration_seconds", "Time that answered requests spent in a stage", "histogram")
    batches = family_of("inferbus_batch_rows", "Rows in each batch", "histogram")
    for each in series:
        if counts := each.counts if each.counts[counters.SUCCESS] else None:  # an unused model has many empty series
            for stage in counters.SUMMARIES:
                bins, total_s = counters.bins(counts, stage), total_ns(counts, stage) / 1e9
                _add(stages, each.labels | {"stage": stage}, SECONDS_BOUNDS, bins, total_s)
            sizes = [(rows, counts[counters.of_batches(rows, "count")]) for rows in statistics.batch_sizes(counts)]
            _add(batches, each.labels, ROWS_BOUNDS, sizes, sum(rows * count for rows, count in sizes))
    yield from (stages, batches)
    for name, description in (
        (counters.REDELIVERIES, "Requests that came again, after a worker or a connection was lost"),
        (counters.RESTARTS, "Instance processes that died, and were replaced"),
    ):
        samples = [(each.labels, each.counts[name]) for each in series]
        yield family_of(f"inferbus_{name}_total", description, "counter", samples)
    yield family_of("inferbus_workers", "Workers that have started", "gauge", [({}, catalog.started_workers)])
    ready = dict.fromkeys(catalog.orphans, False) | {
        name: bool(ready_versions(model)) for name, model in catalog.models.items() if model.wanted or model.declined
    }
    states = [({"model": name}, float(is_ready)) for name, is_ready in ready.items()]
    yield family_of("inferbus_model_ready", "Whether a model that was asked for can answer", "gauge", states)


def _add(
    family: Metric, labels: Labels, bounds: Sequence[float], seen: Sequence[tuple[float, int]], total: float
) -> None:
    add_histogram(family, labels, bounds, [sum(n for value, n in seen if value <= bound) for bound in bounds], total)

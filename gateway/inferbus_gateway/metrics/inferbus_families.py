"""The metrics that Triton lacks: histograms, restarts, queues, tenants' usage, drift and shadow versions."""

import math
from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from inferbus.protocol import counters
from inferbus.registry.catalog import Catalog, ready_versions
from inferbus_gateway.core import statistics
from inferbus_gateway.fleet.drift import Drift
from inferbus_gateway.metrics.latencies import total_ns
from inferbus_gateway.metrics.process_stats import LIMITS, ProcessStats
from inferbus_gateway.metrics.reading import FleetReading
from inferbus_gateway.metrics.series import Labels, Series, add_histogram, family_of

_SHADOW = {
    "compared": (counters.SHADOW_COMPARED, 1, "A shadow version's answers that were compared with the live one's"),
    "differed": (counters.SHADOW_DIFFERED, 1, "Those that differed"),
    "top_class_differed": (counters.SHADOW_TOP_DIFFERED, 1, "Those whose largest value was in another place"),
    "gap": (counters.SHADOW_GAP_PPM, 1e6, "The sum of their relative differences"),
}

SECONDS_BOUNDS = (*(counters.TICK_NS * 2**index / 1e9 for index in range(3, 23)), math.inf)  # 125 us to 66 s
ROWS_BOUNDS = (*(2**index for index in range(11)), math.inf)


def drift_families(series: Sequence[Series], drifts: Sequence[Drift]) -> Iterator[Metric]:
    labels = {(each.model, each.version): each.labels for each in series}
    found = [(own, drift) for drift in drifts if (own := labels.get((drift["model"], drift["version"])))]
    scores = [
        (own | {"side": each["side"], "tensor": each["tensor"]}, each["score"])
        for own, drift in found
        for each in drift["tensors"]
    ]
    yield family_of("inferbus_drift_score", "How far a tensor is from its baseline, from 0 to 1", "gauge", scores)
    sizes = [
        (own | {"of": of}, count)
        for own, drift in found
        for of, count in (("baseline", drift["baseline_samples"]), ("recent", drift["recent_samples"]))
    ]
    yield family_of("inferbus_drift_samples", "Samples that the score rests on", "gauge", sizes)
    shadows = [each for each in series if each.counts[counters.SHADOW_COMPARED]]
    for name, (counter, unit, description) in _SHADOW.items():
        totals = [(each.labels, each.counts[counter] / unit) for each in shadows]
        yield family_of(f"inferbus_shadow_{name}_total", description, "counter", totals)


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


def queue_families(fleet: FleetReading, wants_a_worker: bool) -> Iterator[Metric]:
    """An autoscaler needs these while there is no worker to report anything."""
    depths = {name: depth.waiting + depth.taken for name, depth in fleet.depths.items()}
    if wants_a_worker:
        depths[""] = 1
    ages = {name: depth.oldest_s for name, depth in fleet.depths.items()}
    rows = dict.fromkeys(fleet.depths, 0) | dict(fleet.job_rows)
    for name, description, values in (
        ("inferbus_queue_depth", "Requests that wait or run", depths),
        ("inferbus_queue_age_seconds", "Age of the oldest request in the queue", ages),
        ("inferbus_job_rows_waiting", "Rows of jobs that have no answer yet", rows),
    ):
        yield family_of(name, description, "gauge", [({"model": model}, value) for model, value in values.items()])


def usage_families(stats: ProcessStats) -> Iterator[Metric]:
    """Unlike the models' counters these are one gateway's own, so sum them over gateways."""
    uses = [({"tenant": tenant, "model": model}, what, n) for (tenant, model, what), n in stats.usage.items()]
    for name, description in (("requests", "Requests within a tenant's limits"), ("rows", "Rows of those requests")):
        counts = [(labels, count) for labels, what, count in uses if what == name]
        yield family_of(f"inferbus_tenant_{name}_total", description, "counter", counts)
    refusals = [(labels | {"limit": what}, count) for labels, what, count in uses if what in LIMITS]
    yield family_of("inferbus_tenant_refusals_total", "Requests over a tenant's limits", "counter", refusals)
    in_flight = [({"tenant": name}, count) for name, count in stats.in_flight.items()]
    yield family_of("inferbus_tenant_requests_in_flight", "A tenant's unanswered requests", "gauge", in_flight)

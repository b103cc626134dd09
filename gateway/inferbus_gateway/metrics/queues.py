"""How much waits for each model. An autoscaler needs these while there is no worker to report anything."""

from collections.abc import Iterator

from prometheus_client import Metric

from inferbus_gateway.metrics.reading import FleetReading
from inferbus_gateway.metrics.series import family_of


def queue_families(fleet: FleetReading, wants_a_worker: bool) -> Iterator[Metric]:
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

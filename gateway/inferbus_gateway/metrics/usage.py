"""What each tenant has used. Unlike the models' counters these are one gateway's own, so sum them over gateways."""

from collections.abc import Iterator

from prometheus_client import Metric

from inferbus_gateway.metrics.figures import LIMITS, Figures
from inferbus_gateway.metrics.series import family_of


def usage_families(figures: Figures) -> Iterator[Metric]:
    uses = [({"tenant": tenant, "model": model}, what, n) for (tenant, model, what), n in figures.usage.items()]
    for name, description in (("requests", "Requests within a tenant's limits"), ("rows", "Rows of those requests")):
        counts = [(labels, count) for labels, what, count in uses if what == name]
        yield family_of(f"inferbus_tenant_{name}_total", description, "counter", counts)
    refusals = [(labels | {"limit": what}, count) for labels, what, count in uses if what in LIMITS]
    yield family_of("inferbus_tenant_refusals_total", "Requests over a tenant's limits", "counter", refusals)
    in_flight = [({"tenant": name}, count) for name, count in figures.in_flight.items()]
    yield family_of("inferbus_tenant_requests_in_flight", "A tenant's unanswered requests", "gauge", in_flight)

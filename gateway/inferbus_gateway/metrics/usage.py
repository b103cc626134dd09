"""What each tenant has used. Unlike the models' counters these are one gateway's own, so sum them over gateways."""

from collections.abc import Iterator

from prometheus_client import Metric

from inferbus_gateway.access.accounts import Accounts
from inferbus_gateway.metrics.series import family_of


def usage_families(accounts: Accounts) -> Iterator[Metric]:
    uses = [({"tenant": tenant, "model": model}, account) for (tenant, model), account in accounts.by_use.items()]
    requests = [(labels, account.requests) for labels, account in uses]
    yield family_of("inferbus_tenant_requests_total", "Requests within a tenant's limits", "counter", requests)
    rows = [(labels, account.rows) for labels, account in uses]
    yield family_of("inferbus_tenant_rows_total", "Rows of those requests", "counter", rows)
    refusals = [
        (labels | {"limit": limit}, account.refusals[limit])
        for labels, account in uses
        for limit in ("rate", "in_flight")
    ]
    yield family_of("inferbus_tenant_refusals_total", "Requests over a tenant's limits", "counter", refusals)
    in_flight = [({"tenant": name}, tenant.slots.used) for name, tenant in accounts.tenants.items()]
    yield family_of("inferbus_tenant_requests_in_flight", "A tenant's unanswered requests", "gauge", in_flight)

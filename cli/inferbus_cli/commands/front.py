"""Runs a gateway from its settings, and tells the user what it serves."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from inferbus import logs, tasks
from inferbus.bus.base import Bus
from inferbus.memory.pool import Pool
from inferbus.redaction import redacted
from inferbus.registry.base import Registry
from inferbus_cli.commands.access import following_keys, tls_of, warn_of_open_ports
from inferbus_cli.commands.addresses import addresses_of
from inferbus_cli.compound_flags import read_metrics_config
from inferbus_cli.lifecycle import settle_heap
from inferbus_cli.settings import Front
from inferbus_cli.tables import as_table, printable
from inferbus_gateway.access.guard import Guard, grpc_restrictions, http_restrictions
from inferbus_gateway.access.keyring import Keyring
from inferbus_gateway.admission import Admission
from inferbus_gateway.context import Context, Limits
from inferbus_gateway.gateway import Gateway
from inferbus_gateway.live_settings import LiveSettings
from inferbus_gateway.metrics.reading import MetricsOptions
from inferbus_gateway.service import Service
from inferbus_gateway.tracing.tracer import Tracer

if TYPE_CHECKING:
    from inferbus.jobs.store import JobStore
    from inferbus_gateway.group.member import Member

log = logging.getLogger(__name__)

MAX_TABLE_ROWS = 40

_SHOWN_AS = {"http": "HTTP     http://{}", "grpc": "gRPC     {}", "metrics": "metrics  http://{}/metrics"}
_SHOWN_WITH_TLS = {"http": "HTTP     https://{}", "grpc": "gRPC     {} (TLS)"}


@asynccontextmanager
async def listening(
    settings: Front,
    bus: Bus,
    registry: Registry,
    pool: Pool,
    min_workers: int,
    jobs: "JobStore | None" = None,
    member: "Member | None" = None,
) -> AsyncIterator[Gateway]:
    new_tracer, new_service = (member.new_tracer, member.new_service) if member else (Tracer, Service)
    async with following_keys(settings, registry) as tenancy, AsyncExitStack() as stack:
        context = _context(settings, pool, tenancy.keyring)
        context.jobs = jobs
        queued_bytes = settings.max_queued_bytes or pool.limit_bytes // 4
        admission = Admission(settings.max_queued_requests, queued_bytes, time.monotonic)
        live = LiveSettings(registry, new_tracer(registry, settings.trace_options()))
        stack.push_async_callback(live.tracer.close)
        service = new_service(bus, registry, context, admission, live, min_workers, settings.strict_readiness, tenancy)
        gateway = Gateway(service, context, addresses_of(settings), tls_of(settings))
        gateway.start(_metrics_options(settings), member.read_figures if member else None)
        try:
            if member:
                stack.push_async_callback(tasks.end_loops, tasks.spawn(member.take_part(gateway)))
            else:
                await gateway.listen()
            if not member or member.number == 1:
                warn_of_open_ports(settings, tenancy.keyring)
            yield gateway
        finally:
            await gateway.stop(settings.exit_timeout_secs)


def _context(settings: Front, pool: Pool, keyring: Keyring) -> Context:
    forwards = (settings.http_header_forward_pattern, settings.grpc_header_forward_pattern)
    http_forwards, grpc_forwards = (re.compile(pattern, re.IGNORECASE) if pattern else None for pattern in forwards)
    return Context(
        pool,
        _limits(settings),
        settings.trust_peers,
        http_forwards,
        grpc_forwards,
        http_guard=Guard(keyring.identify, http_restrictions(settings.http_restricted_api)),
        grpc_guard=Guard(keyring.identify, grpc_restrictions(settings.grpc_restricted_protocol)),
        metrics_guard=Guard(keyring.identify) if settings.metrics_require_key else Guard(),
    )


async def announce_when_started(gateway: Gateway, quietly: bool = False) -> None:
    service, pause_s = gateway.service, 0.01
    while not service.started:
        await asyncio.sleep(pause_s := min(pause_s * 1.05, 0.5))
    settle_heap()
    if quietly:
        return
    rows = [
        (printable(row["name"]), row.get("version", "-"), printable(_status(row)))
        for row in service.repository_index(only_ready=False)
    ]
    lines = [
        *as_table([("model", "version", "status"), *rows[:MAX_TABLE_ROWS]]),
        *([f"... and {len(rows) - MAX_TABLE_ROWS} more"] if len(rows) > MAX_TABLE_ROWS else []),
        "",
        *(
            (_SHOWN_WITH_TLS if name in gateway.tls else _SHOWN_AS)[name].format(address)
            for name, address in gateway.addresses.items()
        ),
    ]
    if address := gateway.addresses.get("http"):
        lines.append(f"console  http{'s' * ('http' in gateway.tls)}://{address}/ui")
    if logs.current.log_format == "json":  # a container's two streams are read as one
        log.info("%s", "\n".join(["the server has started", *lines]))
    else:
        print(redacted("\n".join(["", *lines, ""])), flush=True)


def _limits(settings: Front) -> Limits:
    return Limits(
        request_bytes=settings.max_request_bytes,
        inflated_bytes=min(settings.max_inflated_bytes, settings.max_request_bytes),
        tensors=settings.max_tensors,
        nesting=settings.max_nesting,
        timeout_s=settings.request_timeout_secs,
        stall_s=settings.client_timeout_secs,
    )


def _metrics_options(settings: Front) -> MetricsOptions:
    config = read_metrics_config(settings.metrics_config)
    quantiles = config.summary_quantiles if config.summary_latencies else ()
    return MetricsOptions(settings.allow_cpu_metrics, config.counter_latencies, config.histogram_latencies, quantiles)


def _status(row: dict[str, str]) -> str:
    return ": ".join(filter(None, (row.get("state", "not loaded"), row.get("reason"))))

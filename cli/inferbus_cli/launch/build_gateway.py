"""Runs a gateway from its settings."""

import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from inferbus.bus.base import Bus
from inferbus.bus.memory import MemoryBus
from inferbus.registry.base import Registry
from inferbus.system import tasks
from inferbus.transfer.pool import Pool
from inferbus_cli.launch.addresses import addresses_of
from inferbus_cli.launch.build_access import following_keys, tls_of, warn_of_open_ports
from inferbus_cli.settings.compound_flags import read_metrics_config
from inferbus_cli.settings.server import FrontendSettings
from inferbus_gateway.access.guard import Guard, Keyring, grpc_restrictions, http_restrictions
from inferbus_gateway.core.admission import NATS_COPIES, Admission, Budget
from inferbus_gateway.core.context import Context, Limits
from inferbus_gateway.core.live_settings import LiveSettings
from inferbus_gateway.core.service import Service
from inferbus_gateway.core.shared_state import LocalState
from inferbus_gateway.core.tracing.tracer import Tracer
from inferbus_gateway.metrics.reading import MetricsOptions
from inferbus_gateway.server import Gateway

if TYPE_CHECKING:
    from inferbus.jobs.store import JobStore
    from inferbus_gateway.multiprocess.process import GatewayProcess


@asynccontextmanager
async def listening(
    settings: FrontendSettings,
    bus: Bus,
    registry: Registry,
    pool: Pool,
    min_workers: int,
    jobs: "JobStore | None" = None,
    process: "GatewayProcess | None" = None,
) -> AsyncIterator[Gateway]:
    shared = process or LocalState()
    async with following_keys(settings, bus, registry) as tenancy, AsyncExitStack() as stack:
        context = _context(settings, pool, tenancy.keyring, jobs)
        queued_bytes = settings.max_queued_bytes or pool.limit_bytes // 4
        copies = 1 if isinstance(bus, MemoryBus) else NATS_COPIES
        admission = Admission(settings.max_queued_requests, queued_bytes, context.budget, time.monotonic, copies)
        tracer = Tracer(registry, settings.trace_options(), shared.trace_counters, shared.trace_files)
        stack.push_async_callback(tracer.close)
        live = LiveSettings(registry, tracer)
        service = Service(
            bus, registry, context, admission, live, min_workers, settings.strict_readiness, tenancy, shared
        )
        gateway = Gateway(service, context, addresses_of(settings), tls_of(settings))
        gateway.start(_metrics_options(settings), process.read_stats if process else None)
        try:
            if process:
                stack.push_async_callback(tasks.end_loops, tasks.spawn(process.take_part(gateway)))
            else:
                await gateway.listen()
            if not process or process.number == 1:
                stack.push_async_callback(tasks.cancel, tasks.spawn(warn_of_open_ports(settings, tenancy.keyring)))
            yield gateway
        finally:
            await gateway.stop(settings.exit_timeout_secs)


def _context(settings: FrontendSettings, pool: Pool, keyring: Keyring, jobs: "JobStore | None") -> Context:
    forwards = (settings.http_header_forward_pattern, settings.grpc_header_forward_pattern)
    http_forwards, grpc_forwards = (re.compile(pattern, re.IGNORECASE) if pattern else None for pattern in forwards)
    return Context(
        pool,
        _limits(settings),
        Budget(settings.max_total_queued_bytes or pool.limit_bytes),
        settings.trust_peers,
        http_forwards,
        grpc_forwards,
        http_guard=Guard(keyring.identify, http_restrictions(settings.http_restricted_api)),
        grpc_guard=Guard(keyring.identify, grpc_restrictions(settings.grpc_restricted_protocol)),
        jobs=jobs,
        metrics_guard=Guard(keyring.identify) if settings.metrics_require_key else Guard(),
    )


def _limits(settings: FrontendSettings) -> Limits:
    return Limits(
        request_bytes=settings.max_request_bytes,
        inflated_bytes=min(settings.max_inflated_bytes, settings.max_request_bytes),
        tensors=settings.max_tensors,
        nesting=settings.max_nesting,
        timeout_s=settings.request_timeout_secs,
        stall_s=settings.client_timeout_secs,
    )


def _metrics_options(settings: FrontendSettings) -> MetricsOptions:
    config = read_metrics_config(settings.metrics_config)
    quantiles = config.summary_quantiles if config.summary_latencies else ()
    return MetricsOptions(settings.allow_cpu_metrics, config.counter_latencies, config.histogram_latencies, quantiles)

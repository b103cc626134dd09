"""`inferbus up`."""

import asyncio
import logging
import os
import tempfile
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

from inferbus.bus.nats_users import GATEWAY, WORKER, is_producer
from inferbus.cluster_file import Cluster, announced, cluster_file_path
from inferbus.host import usable_cores
from inferbus.urls import host_and_port
from inferbus_cli import OWN_COMMAND
from inferbus_cli.data_dir import claimed, forget_last_run
from inferbus_cli.flags import as_variables
from inferbus_cli.lifecycle import settle_heap, unless_stopped
from inferbus_cli.local_brokers import LocalBroker, prepare_brokers, with_ports_chosen
from inferbus_cli.settings import ABANDONED_WORK_S, LOOPBACK, STOP_MARGIN_S, GatewaySettings, UpSettings, WorkerSettings
from inferbus_cli.supervisor import Program, Supervisor

log = logging.getLogger(__name__)


async def run(settings: UpSettings, stopping: asyncio.Event) -> None:
    settings = with_ports_chosen(settings)
    async with AsyncExitStack() as stack:
        supervisor = stack.enter_context(Supervisor(stopping))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="inferbus-")))
        data = stack.enter_context(claimed(Path(settings.data_dir))) if settings.data_dir else None
        nats, redis = prepare_brokers(settings, folder, data)
        # Each group stops before the one above it, so the gateway drains while its workers still answer.
        await stack.enter_async_context(supervisor.running([nats.program, redis.program], STOP_MARGIN_S))
        if await unless_stopped(_listening(nats, redis, reused=bool(data)), stopping):
            _announce(stack, settings, nats, redis)
            workers = _workers(settings, nats.urls[WORKER], redis.url)
            await stack.enter_async_context(supervisor.running(workers, STOP_MARGIN_S))
            own = {"nats": nats.urls[GATEWAY], "redis": redis.url, "min_workers": settings.workers}
            gateway = GatewaySettings.model_validate(settings.model_dump() | own)
            await stack.enter_async_context(_running_gateway(gateway, supervisor, stopping))
            settle_heap()
            await stopping.wait()


async def _listening(nats: LocalBroker, redis: LocalBroker, reused: bool) -> None:
    await nats.wait_until_listening()
    await redis.wait_until_listening()
    if reused:
        await forget_last_run(redis.url)


def _announce(stack: AsyncExitStack, settings: UpSettings, nats: LocalBroker, redis: LocalBroker) -> None:
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(settings.http_address, settings.http_address)
    producers = {user: url for user, url in nats.urls.items() if is_producer(user)}
    http = "https://" * bool(settings.tls_files("http")) + host_and_port(host, settings.http_port)
    cluster = Cluster(nats.url, redis.url, http, producers)
    try:
        path = stack.enter_context(announced(cluster))
    except OSError as error:
        log.warning("cannot write %s (%s); set INFERBUS_CLUSTER_FILE", cluster_file_path(), error.strerror)
    else:
        log.info("NATS is on port %d and Redis on port %d; their URLs are in %s", nats.port, redis.port, path)


def _workers(settings: UpSettings, nats_url: str, redis_url: str) -> list[Program]:
    cores = settings.cores or max(1, usable_cores() // settings.workers)
    own = {"nats": nats_url, "redis": redis_url, "cores": cores, "exit_timeout_secs": ABANDONED_WORK_S}
    # Settings travel as variables, because other users can read a command line.
    variables = os.environ | as_variables(WorkerSettings.model_validate(settings.model_dump() | own))
    return [Program(f"worker {n}", [*OWN_COMMAND, "worker"], variables) for n in range(1, settings.workers + 1)]


def _running_gateway(
    settings: GatewaySettings, supervisor: Supervisor, stopping: asyncio.Event
) -> AbstractAsyncContextManager[None]:
    if settings.gateways > 1:
        from inferbus_cli.commands.gateway_group import running_group

        return running_group(settings, supervisor, stopping)
    gateway = Program("the gateway", [*OWN_COMMAND, "gateway"], os.environ | as_variables(settings))
    return supervisor.running([gateway], settings.exit_timeout_secs + STOP_MARGIN_S)

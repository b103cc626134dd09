"""`inferbus up`."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

from inferbus.bus.nats_users import GATEWAY, WORKER, is_producer
from inferbus.system.cluster_file import Cluster, announced, cluster_file_path
from inferbus.system.errors import SetupError
from inferbus.system.host import describe_exit, tethered, usable_cores
from inferbus.system.processes import wait_for_exit
from inferbus.system.urls import host_and_port
from inferbus_cli import OWN_COMMAND
from inferbus_cli.launch.data_dir import DataDir
from inferbus_cli.launch.lifecycle import settle_heap, unless_stopped
from inferbus_cli.launch.local_brokers import LocalBroker, prepare_brokers, with_ports_chosen
from inferbus_cli.launch.state_home import has_rollbacks, kept_state
from inferbus_cli.launch.supervisor import Program, Supervisor
from inferbus_cli.settings.brokers import Brokers
from inferbus_cli.settings.flags import as_variables
from inferbus_cli.settings.server import (
    ABANDONED_WORK_S,
    DATA_VARIABLE,
    LOOPBACK,
    STOP_MARGIN_S,
    GatewaySettings,
    UpSettings,
    WorkerSettings,
)

log = logging.getLogger(__name__)


async def run(settings: UpSettings, stopping: asyncio.Event) -> None:
    async with AsyncExitStack() as stack:
        supervisor = stack.enter_context(Supervisor(stopping))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="inferbus-")))
        data = None if settings.ephemeral else stack.enter_context(kept_state(settings))
        log.info(
            "keys, pushed models, rollouts and jobs %s", f"are kept in {data.path}" if data else "end with this run"
        )
        settings, steps = with_ports_chosen(settings, data), _first_steps(settings, data) if data else {}
        nats, redis = prepare_brokers(settings, folder, data.path if data else None)
        # Each group stops before the one above it, so the gateway drains while its workers still answer.
        await stack.enter_async_context(supervisor.running([nats.program, redis.program], STOP_MARGIN_S))
        if await unless_stopped(_brokers_ready(nats, redis, steps), stopping):
            if data:
                data.record.must_enable_keys = False
                if settings.model_control_mode == "explicit":
                    data.record.load_model = settings.load_model
                data.save()
            _announce(stack, settings, nats, redis)
            workers = _workers(settings, nats.urls[WORKER], redis.url)
            await stack.enter_async_context(supervisor.running(workers, STOP_MARGIN_S))
            own = {"nats": nats.urls[GATEWAY], "redis": redis.url, "min_workers": settings.workers}
            gateway = GatewaySettings.model_validate(settings.model_dump() | own)
            await stack.enter_async_context(_running_gateway(gateway, data, supervisor, stopping))
            settle_heap()
            await stopping.wait()


def _first_steps(settings: UpSettings, data: DataDir) -> dict[str, list[object]]:
    """Those of last_run.py, with their arguments."""
    steps: dict[str, list[object]] = {}
    if data.has_run():
        steps["forget_workers"] = []
    if data.has_run() and not settings.data_dir:
        steps["forget_settings"] = []
        if settings.model_control_mode == "explicit":
            steps["review_loads"] = [data.record.load_model, settings.load_model]
    if has_rollbacks():
        has_own_state = data.holds_anything() or bool(settings.data_dir and data.has_run())
        steps["follow_rollbacks"] = [str(data.path), has_own_state]
    if data.record.must_enable_keys:
        steps["require_keys"] = []
    return steps


async def _brokers_ready(nats: LocalBroker, redis: LocalBroker, steps: dict[str, list[object]]) -> None:
    await nats.wait_until_listening()
    await redis.wait_until_listening()
    if steps:
        command = tethered([sys.executable, "-P", "-m", "inferbus_cli.launch.last_run", json.dumps(steps)])
        variables = os.environ | as_variables(Brokers.model_validate({"nats": nats.url, "redis": redis.url}))
        with subprocess.Popen(command, env=variables, start_new_session=True) as child:
            try:
                if returncode := await wait_for_exit(child):
                    raise SetupError(f"the program that readies NATS and Redis {describe_exit(returncode)}")
            finally:
                child.kill()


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
    settings: GatewaySettings, data: DataDir | None, supervisor: Supervisor, stopping: asyncio.Event
) -> AbstractAsyncContextManager[None]:
    variables = os.environ | {DATA_VARIABLE: str(data.path) if data else ""}
    if settings.gateways > 1:
        from inferbus_cli.launch.gateway_group import running_group

        return running_group(settings, variables, supervisor, stopping)
    gateway = Program("the gateway", [*OWN_COMMAND, "gateway"], variables | as_variables(settings))
    return supervisor.running([gateway], settings.exit_timeout_secs + STOP_MARGIN_S)

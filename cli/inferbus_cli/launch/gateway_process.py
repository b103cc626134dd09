"""One gateway process of a cluster, alone or as one of a group."""

import asyncio
import os
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

from inferbus.bus.nats.upkeep import maintaining_streams
from inferbus.registry.base import Registry
from inferbus.transfer.pool import Pool
from inferbus_cli.launch.announcement import announce_when_started
from inferbus_cli.launch.build_gateway import listening
from inferbus_cli.launch.connect import joined, serving_jobs
from inferbus_cli.launch.health import answering_probes
from inferbus_cli.launch.lifecycle import unless_stopped
from inferbus_cli.settings.server import DATA_VARIABLE, MEMBER_VARIABLE, GatewaySettings
from inferbus_gateway.fleet.scale_to_zero import allowing_scale_to_zero


async def run(settings: GatewaySettings, stopping: asyncio.Event) -> None:
    pool, process = Pool(settings.tensor_memory_bytes), None
    if member := os.environ.get(MEMBER_VARIABLE):
        from inferbus_gateway.multiprocess.process import GatewayProcess

        process = GatewayProcess(*map(int, member.split()))
    async with (
        joined(settings, pool) as (bus, registry),
        _passing_on_rollbacks(registry) if process is None or process.number == 1 else nullcontext(),
        maintaining_streams(bus, registry.claim),
        serving_jobs(bus, registry, settings.job_bytes_per_owner) as jobs,
        allowing_scale_to_zero(bus, registry, enabled=not settings.min_workers),
        listening(settings, bus, registry, pool, settings.min_workers, jobs, process) as gateway,
        answering_probes(settings.health_address, settings.health_port, gateway.service.why_not_ready),
    ):
        await unless_stopped(announce_when_started(gateway, quietly=bool(process and process.number > 1)), stopping)
        await stopping.wait()


def _passing_on_rollbacks(registry: Registry) -> AbstractAsyncContextManager[None]:
    if not (folder := os.environ.get(DATA_VARIABLE)):
        return nullcontext()
    from inferbus_cli.launch.data_dir import DataDir
    from inferbus_cli.launch.kept_rollouts import passing_on_rollbacks

    return passing_on_rollbacks(registry, DataDir(Path(folder)))

"""`inferbus gateway`."""

import asyncio

from inferbus.jobs.office import keeping_jobs
from inferbus.memory.pool import Pool
from inferbus_cli.commands.brokers import joined
from inferbus_cli.commands.front import announce_when_started, listening
from inferbus_cli.health import answering_probes
from inferbus_cli.lifecycle import unless_stopped
from inferbus_cli.settings import GatewaySettings
from inferbus_gateway.fleet.parking import parking


async def run(settings: GatewaySettings, stopping: asyncio.Event) -> None:
    pool = Pool(settings.tensor_memory_bytes)
    async with (
        joined(settings, pool) as (bus, registry),
        keeping_jobs(bus, registry, settings.job_bytes_per_owner) as jobs,
        parking(bus, registry, enabled=not settings.min_workers),
        listening(settings, bus, registry, pool, settings.min_workers, jobs) as gateway,
        answering_probes(settings.health_address, settings.health_port, gateway.service.why_not_ready),
    ):
        await unless_stopped(announce_when_started(gateway), stopping)
        await stopping.wait()

"""`inferbus worker`."""

import asyncio
import logging
from collections.abc import Iterator

from inferbus.bus.nats.content import NatsContentStore
from inferbus.bus.nats.upkeep import maintaining_streams
from inferbus.transfer.pool import Pool
from inferbus_cli.launch.build_worker import new_worker
from inferbus_cli.launch.connect import joined, serving_jobs
from inferbus_cli.launch.health import answering_probes
from inferbus_cli.launch.lifecycle import settle_heap, unless_stopped
from inferbus_cli.settings.server import WorkerSettings
from inferbus_workers.jobs.runner import JobRunner

log = logging.getLogger(__name__)


async def run(settings: WorkerSettings, stopping: asyncio.Event) -> None:
    pool, started = Pool(settings.tensor_memory_bytes), False

    def why_not_ready() -> Iterator[str]:
        if stopping.is_set():
            yield "the worker is shutting down"
        if not bus.connected:
            yield "the worker cannot reach NATS"
        if not started:
            yield "the worker is loading its models"

    async with (
        joined(settings, pool) as (bus, registry),
        maintaining_streams(bus, registry.claim),
        serving_jobs(bus, registry, settings.job_bytes_per_owner) as jobs,
        answering_probes(settings.health_address, settings.health_port, why_not_ready),
    ):
        worker = new_worker(settings, bus, registry, pool, NatsContentStore(bus.link))
        runner = JobRunner(bus, registry, jobs)
        try:
            if await unless_stopped(worker.start(settings.models_to_load(), settings.exit_on_error), stopping):
                await runner.start()
                settle_heap()
                started = True
                log.info("the worker is ready")
                await stopping.wait()
        finally:
            await runner.stop()
            await worker.stop(settings.exit_timeout_secs)

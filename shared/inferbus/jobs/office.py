"""What every gateway and worker of a cluster does for jobs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from inferbus.bus.nats import NatsBus
from inferbus.jobs.service import JobService
from inferbus.jobs.storage import JobStorage
from inferbus.jobs.store import JobStore
from inferbus.jobs.sweeper import keep_sweeping
from inferbus.registry.base import Registry
from inferbus.system import tasks


@asynccontextmanager
async def keeping_jobs(bus: NatsBus, registry: Registry | None = None, owner_bytes: int = 0) -> AsyncIterator[JobStore]:
    link = bus.storage_link
    if bus.connected:
        await link.wait_until_connected()
    desk = JobService(bus, store := JobStore(JobStorage(link), owner_bytes=owner_bytes), registry)
    await desk.start()
    sweeper = tasks.spawn(keep_sweeping(store))
    try:
        yield store
    finally:
        await tasks.end_loops(sweeper)
        await desk.stop()

"""`inferbus serve`."""

import asyncio

from inferbus.bus.memory import MemoryBus
from inferbus.registry.orders import follow_log_settings
from inferbus.transfer.pool import Pool
from inferbus_cli.launch.announcement import announce_when_started
from inferbus_cli.launch.build_gateway import listening
from inferbus_cli.launch.build_worker import new_worker
from inferbus_cli.launch.kept_rollouts import RegistryWithRollouts
from inferbus_cli.launch.lifecycle import unless_stopped
from inferbus_cli.settings.server import ABANDONED_WORK_S, ServeSettings


async def run(settings: ServeSettings, stopping: asyncio.Event) -> None:
    bus, pool = MemoryBus(), Pool(settings.tensor_memory_bytes)
    registry = RegistryWithRollouts([] if settings.ephemeral else settings.model_repository)
    await registry.restore(own=True)
    follow_log_settings(registry)
    worker = new_worker(settings, bus, registry, pool)
    try:
        async with listening(settings, bus, registry, pool, min_workers=1) as gateway:
            if await unless_stopped(worker.start(settings.models_to_load(), settings.exit_on_error), stopping):
                await announce_when_started(gateway)
                await stopping.wait()
    finally:
        await worker.stop(ABANDONED_WORK_S)

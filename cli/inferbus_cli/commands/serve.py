"""`inferbus serve`."""

import asyncio

from inferbus.bus.memory import MemoryBus
from inferbus.memory.pool import Pool
from inferbus.registry.orders import follow_log_settings
from inferbus_cli.commands.announcement import announce_when_started
from inferbus_cli.commands.back import new_worker
from inferbus_cli.commands.front import listening
from inferbus_cli.kept_rollouts import RegistryWithRollouts
from inferbus_cli.lifecycle import unless_stopped
from inferbus_cli.settings import ABANDONED_WORK_S, ServeSettings


async def run(settings: ServeSettings, stopping: asyncio.Event) -> None:
    bus, pool = MemoryBus(), Pool(settings.tensor_memory_bytes)
    registry = RegistryWithRollouts([] if settings.ephemeral else settings.model_repository)
    await registry.restore()
    follow_log_settings(registry)
    worker = new_worker(settings, bus, registry, pool)
    try:
        async with listening(settings, bus, registry, pool, min_workers=1) as gateway:
            if await unless_stopped(worker.start(settings.models_to_load(), settings.exit_on_error), stopping):
                await announce_when_started(gateway)
                await stopping.wait()
    finally:
        await worker.stop(ABANDONED_WORK_S)

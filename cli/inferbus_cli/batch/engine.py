"""Where rows are sent: to a cluster, or to a worker in this process. Either runs on a thread of its own."""

import argparse
import contextlib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TypeVar

import uvloop

from inferbus.bus.base import Bus
from inferbus.bus.memory import MemoryBus
from inferbus.system import tasks
from inferbus.system.errors import SetupError, quoted
from inferbus.system.loop_thread import LoopThread
from inferbus.transfer.pool import Pool
from inferbus_cli.launch.lifecycle import start_logging
from inferbus_cli.settings.flags import read_settings
from inferbus_cli.settings.server import ABANDONED_WORK_S, ModelSettings

CATALOG_WAIT_S = 60

B = TypeVar("B", bound=Bus)


@contextlib.contextmanager
def on_thread(opening: contextlib.AbstractAsyncContextManager[B]) -> Iterator[tuple[B, LoopThread]]:
    thread, stack = LoopThread(uvloop.new_event_loop(), "inferbus-batch"), contextlib.AsyncExitStack()
    try:
        yield thread.run(stack.enter_async_context(opening)), thread
    finally:
        thread.stop_after(stack.aclose())


def chosen_bus(flags: argparse.Namespace) -> contextlib.AbstractAsyncContextManager[Bus]:
    if flags.model_repository:
        return _own_worker(flags)
    from inferbus_cli.launch.connect import connected_bus, nats_url

    try:
        nats_url(flags)
    except SetupError:
        if not flags.nats:
            raise SetupError("give --model-repository DIR or --nats URL, or start `inferbus up`") from None
    return connected_bus(flags)


@contextlib.asynccontextmanager
async def _own_worker(flags: argparse.Namespace) -> AsyncIterator[Bus]:
    from inferbus_cli.launch.build_worker import new_worker
    from inferbus_cli.launch.kept_rollouts import RegistryWithRollouts

    chosen = argparse.Namespace(model_repository=flags.model_repository, model_control_mode="explicit", log_info=False)
    settings = read_settings(ModelSettings, chosen)
    start_logging(settings)
    bus, registry = MemoryBus(), RegistryWithRollouts([] if flags.ephemeral else settings.model_repository)
    await registry.restore(own=False)
    worker = new_worker(settings, bus, registry, Pool(settings.tensor_memory_bytes))
    everything = "*" in settings.load_model or _may_call_others(flags.model_repository)
    try:
        await worker.start(None if everything else [flags.model, *settings.load_model], exit_on_error=False)
        await tasks.poll_until(lambda: registry.catalog.started_workers > 0, CATALOG_WAIT_S)
        if not ((record := registry.catalog.models.get(flags.model)) and record.pulling):
            raise SetupError(f"cannot load model {quoted(flags.model)}, for the reason above")
        yield bus
    finally:
        await worker.stop(ABANDONED_WORK_S)


def _may_call_others(repositories: list[str]) -> bool:
    """Which models a Python model calls is known only once it runs, so then all are loaded."""
    sources = (path for repository in repositories for path in Path(repository).glob("*/*/*.py"))
    return any(path.is_file() and b"InferenceRequest(" in path.read_bytes() for path in sources)

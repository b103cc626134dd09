"""How every server command starts and stops."""

import asyncio
import ctypes
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import uvloop

from inferbus.system import logs, tasks
from inferbus.system.errors import SetupError, quoted
from inferbus_cli.settings.server import Common

CANNOT_START = 1  # trying again will not help
CRASHED = 70


def start_logging(settings: Common) -> None:
    switches = settings.log_info, settings.log_warning, settings.log_error
    logs.apply(logs.LogSettings(settings.log_file, *switches, settings.log_verbose, settings.log_format))
    logs.choose(logs.Choices(settings.log_error_text, settings.log_model_output == "raw"))
    logging.captureWarnings(True)
    try:
        logs.add_handler(logging.getLogger(), logging.INFO)
    except OSError as error:
        raise SetupError(f"cannot write --log-file {quoted(settings.log_file)}: {error.strerror}") from None


def run_until_signalled(command: Callable[[asyncio.Event], Awaitable[None]], settings: Common) -> None:
    """The event is set at SIGTERM or SIGINT. A second Ctrl-C ends the process at once."""

    async def run() -> None:
        stopping, loop = asyncio.Event(), asyncio.get_running_loop()

        def interrupt() -> None:
            if stopping.is_set():
                os._exit(130)
            stopping.set()

        loop.add_signal_handler(signal.SIGTERM, stopping.set)
        loop.add_signal_handler(signal.SIGINT, interrupt)
        await command(stopping)

    # Every connection and every large tensor is a descriptor.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    _hide_unused_packages(settings)
    uvloop.run(run())


def _hide_unused_packages(settings: Common) -> None:
    """The clients of NATS and Redis import these wherever they are installed, for WebSockets and their own metrics."""
    sys.modules.setdefault("aiohttp", None)  # type: ignore[arg-type]
    if not settings.trace_options().exports:
        sys.modules.setdefault("opentelemetry", None)  # type: ignore[arg-type]


async def unless_stopped(work: Coroutine[Any, Any, None], stopping: asyncio.Event) -> bool:
    """Run `work`, giving up if the process is told to stop. Says whether it finished."""
    working, waiting = asyncio.create_task(work), asyncio.create_task(stopping.wait())
    await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    if not working.done():
        await tasks.cancel(working)
        return False
    working.result()
    return True


def settle_heap() -> None:
    """What start-up made lives for ever, so the collector need not look at it again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what start-up has freed
        trim(0)

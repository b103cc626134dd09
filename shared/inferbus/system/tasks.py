"""Background tasks that are neither lost to the garbage collector nor silent when they fail."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_running: set[asyncio.Task[None]] = set()


def spawn(coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.get_running_loop().create_task(coroutine)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


class Pending(set[asyncio.Task[None]]):
    """The tasks of one owner that have yet to end."""

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self.add(task := spawn(coroutine))
        task.add_done_callback(self.discard)


async def end_loops(*tasks: asyncio.Task[None]) -> None:
    """End tasks that never return. The NATS and Redis clients can swallow a cancellation, so this insists."""
    running = set(tasks)
    while running:
        for task in running:
            task.cancel()
        _, running = await asyncio.wait(running, timeout=0.25)


async def cancel(*tasks: asyncio.Task[None]) -> None:
    """Cancel tasks once, and let them take their time to clean up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def each(items: Iterable[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """The first failure ends the rest, and is raised as it is."""
    waiting = iter(items)

    async def take() -> None:
        for item in waiting:
            await work(item)

    takers = [asyncio.create_task(take()) for _ in range(at_once)]
    try:
        await asyncio.gather(*takers)
    finally:
        await end_loops(*takers)


async def wait_for(event: asyncio.Event, timeout_s: float) -> bool:
    try:
        async with asyncio.timeout(timeout_s):
            return await event.wait()
    except TimeoutError:
        return event.is_set()  # it may have been set in the same turn of the loop


async def poll_until(condition: Callable[[], bool], timeout_s: float, every_s: float = 0.01) -> None:
    """For rare waits, where looking now and then is cheaper than being told on every request."""
    give_up_at = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < give_up_at:
        await asyncio.sleep(every_s)


def _finished(task: asyncio.Task[None]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("a background task failed", exc_info=error)

"""When requests are sent, and percentiles of how long they took."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

TIMER_STEP_S = 0.001  # of the event loop
MAX_BURST = 64  # overdue requests that are sent before answers are read again

Call = Callable[[], Awaitable[object]]  # raises if the answer is an error, or wrong
Send = Callable[[float], Coroutine[Any, Any, None]]  # given the moment from which to time the request
Going = Callable[[float], bool]  # whether to send at that moment


async def keep_busy(send: Send, callers: int, going: Going) -> None:
    """A closed loop: each caller sends again once it is answered. Returns when all are answered."""

    async def keep_calling() -> None:
        while going(now := time.monotonic()):
            await send(now)

    await asyncio.gather(*(keep_calling() for _ in range(callers)))


async def keep_rate(send: Send, rate: float, going: Going, seed: int | None = 0) -> None:
    """An open loop, with Poisson arrivals, or with even ones if there is no seed. Returns when all are answered.

    A request is timed from when it was due, so a stall cannot hide the requests that it delays.
    """
    gaps, due_at, burst = random.Random(seed), time.monotonic(), 0
    async with asyncio.TaskGroup() as calls:
        while going(due_at := due_at + (1 / rate if seed is None else gaps.expovariate(rate))):
            # A little early rather than late, or the timer's coarseness would count as latency.
            wait_s, burst = due_at - time.monotonic() - TIMER_STEP_S, burst + 1
            if wait_s > 0 or burst >= MAX_BURST:
                await asyncio.sleep(max(wait_s, 0))
                burst = 0
            calls.create_task(send(min(due_at, time.monotonic())))


def percentile(ordered: Sequence[float], percent: float) -> float:
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else math.nan

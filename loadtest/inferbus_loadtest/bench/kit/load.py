"""Calls made in a closed or an open loop, and how long they took."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field

from inferbus_loadtest.perf.loops import Call as Call
from inferbus_loadtest.perf.loops import keep_busy, keep_rate, percentile


@dataclass
class Timings:
    seconds: float
    latencies: list[float] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)

    @property
    def throughput(self) -> float:
        return len(self.latencies) / self.seconds

    def percentile_ms(self, percent: float) -> float:
        return round(1000 * percentile(sorted(self.latencies), percent), 1)

    def figures(self) -> dict[str, object]:
        return {
            "a second": round(self.throughput, 1),
            "p50, ms": self.percentile_ms(50),
            "p99, ms": self.percentile_ms(99),
            "failed": self.errors.total(),
        }


async def closed_loop(call: Call, callers: int, seconds: float, warm_up_s: float = 1) -> Timings:
    """Each caller sends again once it is answered. Counts the calls that end within `seconds` after the warm-up."""
    timings, opens_at = Timings(seconds), time.monotonic() + warm_up_s

    async def call_once(began_at: float) -> None:
        if await _succeeds(call, timings) and opens_at <= (now := time.monotonic()) < opens_at + seconds:
            timings.latencies.append(now - began_at)

    await keep_busy(call_once, callers, lambda now: now < opens_at + seconds)
    return timings


async def open_loop(call: Call, rate: float, seconds: float, warm_up_s: float = 1, seed: int = 0) -> Timings:
    """Poisson arrivals. A call is timed from when it was due, so a stall cannot hide the calls that it delays."""
    timings, opens_at = Timings(seconds), time.monotonic() + warm_up_s

    async def call_once(due_at: float) -> None:
        if await _succeeds(call, timings) and due_at >= opens_at:
            timings.latencies.append(time.monotonic() - due_at)

    await keep_rate(call_once, rate, lambda due_at: due_at < opens_at + seconds, seed)
    return timings


async def _succeeds(call: Call, timings: Timings) -> bool:
    try:
        await call()
    except Exception as error:
        timings.errors[str(error)[:200]] += 1
        await asyncio.sleep(0)  # or a call that fails at once would starve the others
        return False
    return True

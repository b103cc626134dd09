"""A light model's latency beside a heavy model that is saturated, against what each does alone."""

import asyncio
import math
import shlex
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from inferbus_loadtest.bench import Rows, say
from inferbus_loadtest.bench.kit.load import Call, Timings, closed_loop, open_loop
from inferbus_loadtest.bench.kit.testbed import Endpoint, Testbed

WARM_UP_S = 2

Calls = Callable[[Endpoint], AbstractAsyncContextManager[tuple[Call, Call]]]  # to the light model, and the heavy


@dataclass(frozen=True)
class Load:
    rate: float  # of the light model's requests
    callers: int  # of the heavy model
    seconds: float

    async def alone(self, light: Call, heavy: Call) -> tuple[Timings, Timings]:
        """Measure this on a server that holds nothing back for the light model."""
        return await self._trickle(light, self.seconds / 2), await self._saturate(heavy, self.seconds)

    async def together(self, light: Call, heavy: Call) -> tuple[Timings, Timings]:
        return await asyncio.gather(self._trickle(light, self.seconds), self._saturate(heavy, self.seconds))

    async def _trickle(self, call: Call, seconds: float) -> Timings:
        return await open_loop(call, self.rate, seconds, WARM_UP_S)

    async def _saturate(self, call: Call, seconds: float) -> Timings:
        return await closed_loop(call, self.callers, seconds, WARM_UP_S)


async def compare(bed: Testbed, load: Load, other: str, calls_to: Calls) -> Rows:
    """Serves the testbed's repository with sharing off, with it on, and by the command of another server if given."""
    serve = [*bed.programs.inferbus, "serve"]
    servers = {"inferbus, sharing off": [*serve, "--device-sharing=false"], "inferbus": serve}
    if other:
        servers["the other"] = shlex.split(other)
    rows: Rows = []
    for name, command in servers.items():
        say(f"measuring {name}")
        server = await bed.server(command, f"--model-repository={bed.repository}")
        async with calls_to(server) as calls:
            if command is not serve:  # which is held against its lone figures with sharing off
                alone = await load.alone(*calls)
                rows.append(_row(name, "each alone", alone, alone))
            rows.append(_row(name, "together", await load.together(*calls), alone))
        await bed.stop(server.member)
    return rows


def _row(server: str, case: str, found: tuple[Timings, Timings], alone: tuple[Timings, Timings]) -> dict[str, object]:
    (light, heavy), (light_alone, heavy_alone) = found, alone
    return {
        "server": server,
        "models": case,
        "light p50, ms": light.percentile_ms(50),
        "light p99, ms": light.percentile_ms(99),
        "p50, times alone": _ratio(light.percentile_ms(50), light_alone.percentile_ms(50)),
        "p99, times alone": _ratio(light.percentile_ms(99), light_alone.percentile_ms(99)),
        "heavy rows a second": round(heavy.throughput, 1),
        "of alone": _ratio(heavy.throughput, heavy_alone.throughput),
        "failed": light.errors.total() + heavy.errors.total(),
    }


def _ratio(value: float, base: float) -> float:
    return round(value / base, 2) if base else math.nan

"""Throughput as workers are added, and with workers of unequal speed, on simulated GPUs."""

import asyncio
import itertools
import shlex
from collections.abc import Sequence

from pydantic import BaseModel, Field

from inferbus_loadtest.bench import Report, Rows, say
from inferbus_loadtest.bench.kit.load import Timings, closed_loop, open_loop
from inferbus_loadtest.bench.kit.simulated import SLOWDOWN_VARIABLE, call_doubler, write_simulated
from inferbus_loadtest.bench.kit.testbed import Endpoint, Testbed
from inferbus_loadtest.chaos.calls import Line

MODEL = "simulated"
CALLERS_A_WORKER = 24  # three batches, so that no worker ever waits
SLOWDOWNS = (1, 4)
STEADY_SHARE = 0.35  # of what the unequal pair can do; half of this is just within the slow one's reach


class Settings(BaseModel):
    workers: int = Field(8, ge=2, le=64, description="how many workers to compare with one")
    seconds: float = Field(10, gt=0, description="how long each measurement lasts")
    other: str = Field("", description="the command of another server, two of which are fed in turn")


async def run(bed: Testbed, settings: Settings) -> Report:
    write_simulated(bed.repository, MODEL)
    repository, seconds = f"--model-repository={bed.repository}", settings.seconds
    first = await bed.worker(repository)
    gateway = [await bed.gateway()]
    one = await _measure("1 worker", gateway, seconds, callers=CALLERS_A_WORKER)
    added = await asyncio.gather(*(bed.worker(repository) for _ in range(settings.workers - 1)))
    many = await _measure("more workers", gateway, seconds, callers=CALLERS_A_WORKER * settings.workers)
    await bed.stop(first, *added)
    await bed.worker(repository, variables={SLOWDOWN_VARIABLE: str(SLOWDOWNS[1])})
    slow = await _measure("the slow worker", gateway, seconds, callers=CALLERS_A_WORKER)
    await bed.worker(repository)
    pairs, total = {"inferbus": gateway}, one.throughput + slow.throughput
    if settings.other:
        command = shlex.split(settings.other)
        pairs["the other, in turn"] = [
            await bed.server(command, repository, variables={SLOWDOWN_VARIABLE: str(each)}) for each in SLOWDOWNS
        ]
    unequal: Rows = []
    for name, servers in pairs.items():
        full = await _measure(name, servers, seconds, callers=2 * CALLERS_A_WORKER)
        steady = await _measure(name, servers, seconds, rate=STEADY_SHARE * total)
        unequal += [
            {"server": name, "load": "full", **full.figures(), "of their sum": round(full.throughput / total, 3)},
            {"server": name, "load": f"{STEADY_SHARE:.0%} of their sum", **steady.figures()},
        ]
    return {
        "Equal workers (simulated)": [
            {"workers": count, **each.figures(), "times one": round(each.throughput / one.throughput, 2)}
            for count, each in ((1, one), (settings.workers, many))
        ],
        "One fast worker, and one four times slower (simulated)": unequal,
    }


async def _measure(
    what: str, servers: Sequence[Endpoint], seconds: float, callers: int = 0, rate: float = 0
) -> Timings:
    say(f"measuring {what}")
    lines = [Line(server.grpc_port) for server in servers]
    turns = itertools.cycle(lines)
    try:
        if callers:
            return await closed_loop(lambda: call_doubler(next(turns), MODEL), callers, seconds, warm_up_s=2)
        return await open_loop(lambda: call_doubler(next(turns), MODEL), rate, seconds)
    finally:
        for line in lines:
            await line.close()

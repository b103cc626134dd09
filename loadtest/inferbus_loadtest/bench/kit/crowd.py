"""Background load from a process of its own that yields the CPU, so that making it does not delay what is timed."""

import asyncio
import contextlib
import json
import os
import sys
import time
from collections.abc import AsyncIterator, Sequence
from subprocess import PIPE
from typing import NamedTuple

import uvloop

from inferbus.system.errors import SetupError
from inferbus.system.host import tethered
from inferbus_loadtest.bench.kit.load import open_loop
from inferbus_loadtest.bench.kit.plain_http import calling

NICENESS = 10


class Sent(NamedTuple):
    rate: float  # as it turned out: less than was asked for, if the machine was too busy
    admitted_rate: float  # after the warm-up
    errors: dict[str, int]


class Crowd:
    def __init__(self, child: asyncio.subprocess.Process, target: tuple[Sequence[int], str, str]) -> None:
        self._child = child
        self._target = target

    async def offer(self, rate: float, seconds: float, warm_up_s: float, seed: int = 0) -> Sent:
        assert self._child.stdin is not None and self._child.stdout is not None
        self._child.stdin.write(json.dumps([*self._target, rate, seconds, warm_up_s, seed]).encode() + b"\n")
        if not (line := await self._child.stdout.readline()):
            raise SetupError("the process that makes the background load has failed")
        return Sent(*json.loads(line))


@contextlib.asynccontextmanager
async def crowd(ports: Sequence[int], model: str, key: str) -> AsyncIterator[Crowd]:
    child = await asyncio.create_subprocess_exec(*tethered([sys.executable, "-m", __name__]), stdin=PIPE, stdout=PIPE)
    try:
        await (started := Crowd(child, (ports, model, key))).offer(1, 0.001, 0)
        yield started
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()


async def _send(
    ports: Sequence[int], model: str, key: str, rate: float, seconds: float, warm_up_s: float, seed: int
) -> Sent:
    began_at, calls = time.monotonic(), 0
    async with calling(ports, model, key) as call_model:

        async def call() -> None:
            nonlocal calls
            calls += 1
            await call_model()

        timings = await open_loop(call, rate, seconds, warm_up_s, seed)
    return Sent(calls / (time.monotonic() - began_at), timings.throughput, timings.errors)


if __name__ == "__main__":
    os.nice(NICENESS)
    for order in sys.stdin:
        print(json.dumps(uvloop.run(_send(*json.loads(order)))), flush=True)

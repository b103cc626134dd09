"""A light model with a latency target beside a heavy one, on a simulated GPU that runs one batch at a time."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from pydantic import BaseModel, Field

from inferbus_loadtest.bench import Report
from inferbus_loadtest.bench.kit.beside import Load, compare
from inferbus_loadtest.bench.kit.load import Call
from inferbus_loadtest.bench.kit.simulated import call_doubler, write_simulated
from inferbus_loadtest.bench.kit.testbed import Endpoint, Testbed
from inferbus_loadtest.chaos.calls import Line

MOST_ROWS = 32


class Settings(BaseModel):
    seconds: float = Field(20, gt=0, description="how long each measurement lasts")
    target_ms: float = Field(40, gt=0, description="the light model's latency target")
    rate: float = Field(50, gt=0, description="the light model's requests a second")
    other: str = Field("", description="the command of another server, to measure too")


async def run(bed: Testbed, settings: Settings) -> Report:
    device, target = bed.folder / "device", {"inferbus.latency_target_ms": str(settings.target_ms)}
    write_simulated(
        bed.repository, "light", batch_ms=3, row_ms=0, max_batch_size=MOST_ROWS, parameters=target, device=device
    )
    write_simulated(bed.repository, "heavy", batch_ms=5, row_ms=8, max_batch_size=MOST_ROWS, device=device)
    rows = await compare(bed, Load(settings.rate, 2 * MOST_ROWS, settings.seconds), settings.other, _calls_to)
    return {f"A 3 ms model with a target of {settings.target_ms:g} ms, beside a heavy one (simulated)": rows}


@contextlib.asynccontextmanager
async def _calls_to(server: Endpoint) -> AsyncIterator[tuple[Call, Call]]:
    async with Line(server.grpc_port) as line:
        yield partial(call_doubler, line, "light"), partial(call_doubler, line, "heavy")

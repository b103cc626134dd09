"""A light model with a latency target beside a heavy one, on a simulated GPU that runs one batch at a time."""

import shlex
from functools import partial

from pydantic import BaseModel, Field

from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit.beside import Load, row_of
from inferbus_loadtest.bench.kit.simulated import call_doubler, write_simulated
from inferbus_loadtest.bench.kit.testbed import Testbed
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
    serve, load = [*bed.programs.inferbus, "serve"], Load(settings.rate, 2 * MOST_ROWS, settings.seconds)
    servers = {"inferbus, sharing off": [*serve, "--device-sharing=false"], "inferbus": serve}
    if settings.other:
        servers["the other"] = shlex.split(settings.other)
    rows, alone = [], None
    for name, command in servers.items():
        say(f"measuring {name}")
        server = await bed.server(command, f"--model-repository={bed.repository}")
        line = Line(server.grpc_port)
        light, heavy = (partial(call_doubler, line, model) for model in ("light", "heavy"))
        if alone is None:
            alone = await load.alone(light, heavy)
            rows.append(row_of(name, "each alone", alone, alone))
        rows.append(row_of(name, "together", await load.together(light, heavy), alone))
        await line.close()
        await bed.stop(server.member)
    return {f"A 3 ms model with a target of {settings.target_ms:g} ms, beside a heavy one (simulated)": rows}

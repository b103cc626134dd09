"""How the CPU that a small request costs grows with connections, and with registered models. Needs wrk."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from inferbus_loadtest.bench import Report, Rows, say
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.bench.racing import generators
from inferbus_loadtest.bench.racing.cases import CASES, write_echo
from inferbus_loadtest.bench.racing.entrant import own_commands, started
from inferbus_loadtest.bench.racing.laps import Lap, Rounds, alternate, figures

FEW = CASES["http"]
FEW_MODELS = 10


class Settings(Rounds):
    mode: list[str] = Field([], description="serve or up, with any flags; may be repeated (default: both)")
    connections: int = Field(2000, gt=FEW.clients, le=10_000, description=f"to compare with {FEW.clients}")
    models: int = Field(200, gt=FEW_MODELS, description=f"to compare with {FEW_MODELS}")
    loaded: bool = Field(False, description="give every model a process; otherwise the idle ones are on demand")


async def run(bed: Testbed, settings: Settings) -> Report:
    generators.require("wrk")
    small, large = (_write(bed.folder / str(count), count, settings.loaded) for count in (FEW_MODELS, settings.models))
    rows: Rows = []
    for mode, command in own_commands(bed, settings.mode).items():
        say(f"measuring {mode}")
        async with started(bed, mode, command, small) as few, started(bed, mode, command, large) as many:
            loads = {
                "few of both": (few, FEW.clients, FEW_MODELS),
                "many connections": (few, settings.connections, FEW_MODELS),
                "many models": (many, FEW.clients, settings.models),
            }
            runners = {
                name: await server.runner(dataclasses.replace(FEW, clients=connections))
                for name, (server, connections, _) in loads.items()
            }
            laps = await alternate(runners, settings)
        for name, (_, connections, models) in loads.items():
            growth = round(100 * (_cpu_us(laps[name]) / _cpu_us(laps["few of both"]) - 1), 1)
            row = {"server": mode, "connections": connections, "models": models, **figures(laps[name])}
            rows.append(row | {"CPU's growth, %": growth})
    idle = "loaded" if settings.loaded else "on demand"
    return {f"Medians of {settings.rounds} rounds of {settings.seconds} s; the idle models are {idle}": rows}


def _write(repository: Path, count: int, loaded: bool) -> Path:
    write_echo(repository / FEW.model.name)
    for number in range(1, count):
        write_echo(repository / f"idle_{number}", on_demand=not loaded)
    return repository


def _cpu_us(laps: Sequence[Lap]) -> float:
    return statistics.median(lap.cpu_us or 0 for lap in laps)

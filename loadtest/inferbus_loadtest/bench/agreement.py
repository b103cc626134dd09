"""`inferbus perf` beside NVIDIA's perf_analyzer, in alternation, on one server and one model."""

import csv
import json
import shlex
import statistics
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from inferbus_loadtest.bench import Report, Rows, say
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.members import output_of

Figures = tuple[float, float]  # throughput, and the median latency in ms


class Settings(BaseModel):
    perf_analyzer: str = Field("perf_analyzer", description="its command")
    repository: Path = Field(description="a model repository")
    model: str = Field(description="the model to call")
    input_data: str = Field("random", description="a file of inputs in perf_analyzer's JSON")
    server: str = Field("", description="the command of a server to use in place of `inferbus serve`")
    protocol: Literal["http", "grpc"] = Field("http", description="http or grpc")
    concurrency: list[int] = Field([], description="a level; may be repeated (default: 1 and 8)")
    rounds: int = Field(3, ge=1, description="how often each tool measures each level")
    window: float = Field(1.5, gt=0, description="the seconds of a window, of which a measurement has three")


async def run(bed: Testbed, settings: Settings) -> Report:
    command = shlex.split(settings.server) or [*bed.programs.inferbus, "serve"]
    server = await bed.server(command, f"--model-repository={settings.repository}")
    url = server.http_url if settings.protocol == "http" else server.grpc_url
    await _ours(bed, settings.model_copy(update={"window": 0.5}), url, 2)  # or the first tool would meet a cold model
    rows: Rows = []
    for callers in settings.concurrency or (1, 8):
        ours: list[Figures] = []
        theirs: list[Figures] = []
        for number in range(settings.rounds):
            for tool, results in [(_ours, ours), (_theirs, theirs)][:: -1 if number % 2 else 1]:
                results.append(await tool(bed, settings, url, callers))
            say(f"concurrency {callers}: perf {ours[-1]}, perf_analyzer {theirs[-1]}")
        for index, figure in enumerate(("a second", "p50, ms")):
            our, their = (statistics.median(each[index] for each in results) for results in (ours, theirs))
            compared = {"perf": round(our, 2), "perf_analyzer": round(their, 2), "ratio": round(our / their, 3)}
            rows.append({"concurrency": callers, "figure": figure, **compared})
    return {f"{settings.model} over {settings.protocol}, medians of {settings.rounds} rounds": rows}


async def _ours(bed: Testbed, settings: Settings, url: str, callers: int) -> Figures:
    """Neither tool is held to its stability rule, so that each measures for the same time."""
    flags = [f"--url={url}", f"--protocol={settings.protocol}", f"--concurrency={callers}", "--json"]
    flags += [f"--input-data={settings.input_data}", f"--window={settings.window}s", "--stability=999"]
    [measured] = json.loads(await output_of([*bed.programs.inferbus, "perf", settings.model, *flags]))
    return measured["throughput"], measured["latency_ms"]["p50"]


async def _theirs(bed: Testbed, settings: Settings, url: str, callers: int) -> Figures:
    sheet = bed.folder / "perf_analyzer.csv"
    flags = ["-m", settings.model, "-u", url, "-i", settings.protocol, "--concurrency-range", str(callers)]
    flags += ["--input-data", settings.input_data, "--stability-percentage", "999", "-f", str(sheet)]
    flags += ["--measurement-interval", str(round(1000 * settings.window))]
    await output_of([*shlex.split(settings.perf_analyzer), *flags])
    [row] = csv.DictReader(sheet.read_text().splitlines())
    return float(row["Inferences/Second"]), float(row["p50 latency"]) / 1000

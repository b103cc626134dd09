"""`serve` and `up` beside any KServe v2 server, in alternation. Needs wrk, and h2load for gRPC."""

import contextlib
import shlex
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Self

import psutil
from pydantic import Field, model_validator

from inferbus.system.errors import SetupError
from inferbus_loadtest.bench import Report, Rows, say
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.bench.racing import generators
from inferbus_loadtest.bench.racing.bare import bare_runners
from inferbus_loadtest.bench.racing.cases import CASES, Case, write_repository
from inferbus_loadtest.bench.racing.entrant import Entrant, own_commands, reached, started
from inferbus_loadtest.bench.racing.laps import Lap, Rounds, alternate, figures, median_rate
from inferbus_loadtest.perf.over_http import HttpTarget
from inferbus_loadtest.perf.target import Model
from inferbus_loadtest.perf.traffic import Inputs, requests_for

OTHER = "the other"
CHECKED_ANSWERS = 8  # of a real model


class Settings(Rounds, protected_namespaces=()):
    case: list[str] = Field([], description=f"{', '.join(CASES)}; may be repeated (default: all, unless --model)")
    mode: list[str] = Field([], description="serve or up, with any flags; may be repeated (default: both)")
    other: str = Field("", description="the command of another server, which takes tritonserver's flags")
    other_url: str = Field("", description="or the HTTP address of one that is running")
    other_grpc_url: str = Field("", description="its gRPC address")
    other_pid: int = Field(0, ge=0, description="its process, for CPU and memory")
    write_repository: str = Field("", description="only write the cases' models to this new folder, for such a server")
    model: str = Field("", description="a real model to race")
    model_repository: str = Field("", description="the repository that has it")
    other_repository: str = Field("", description="the one for --other, if that needs its own")
    input_data: str = Field("", description="real inputs for it, as `inferbus perf` takes; made up if not given")
    clients: int = Field(8, ge=1, le=10_000, description="how many call it at once")
    bare: bool = Field(True, description="also run its ONNX model in a plain loop")

    @model_validator(mode="after")
    def _check(self) -> Self:
        problems = {
            f"--case takes {', '.join(CASES)}; a real model is named by --model": set(self.case) - set(CASES),
            "--model and --model-repository go together": bool(self.model) != bool(self.model_repository),
            "--input-data and --other-repository need --model": (self.input_data or self.other_repository)
            and not self.model,
            "give --other or --other-url, not both": self.other and self.other_url,
            "--other-grpc-url and --other-pid need --other-url": (self.other_grpc_url or self.other_pid)
            and not self.other_url,
            "the case grpc needs --other-grpc-url; give that, or choose others with --case": "grpc" in self.cases
            and self.other_url
            and not self.other_grpc_url,
            f"--other-pid is {self.other_pid}, which is no process": self.other_pid
            and not psutil.pid_exists(self.other_pid),
        }
        if found := [problem for problem, holds in problems.items() if holds]:
            raise ValueError(found[0])
        return self

    @property
    def cases(self) -> list[str]:
        return self.case or ([] if self.model else list(CASES))


async def run(bed: Testbed, settings: Settings) -> Report:
    if settings.write_repository:
        return _export(Path(settings.write_repository))
    generators.require("wrk", *["h2load"] * ("grpc" in settings.cases))
    write_repository(bed.repository)
    rows: Rows = []
    for name in settings.cases:
        say(f"racing {name}")
        async with _entrants(bed, settings, bed.repository, bed.repository) as entrants:
            runners = {each.name: await each.runner(CASES[name]) for each in entrants}
            rows += _rows(name, await alternate(runners, settings))
    if settings.model:
        say(f"racing {settings.model}")
        rows += await _race_real_model(bed, settings)
    return {f"Medians of {settings.rounds} rounds of {settings.seconds} s": rows}


def _export(folder: Path) -> Report:
    try:
        write_repository(folder)
    except OSError as error:
        raise SetupError(f"cannot write {error.filename}: {error.strerror}; name a new folder") from None
    return {f"Written to {folder}": [{"case": name, "model": case.model.name} for name, case in CASES.items()]}


async def _race_real_model(bed: Testbed, settings: Settings) -> Rows:
    ours = Path(settings.model_repository)
    async with _entrants(bed, settings, ours, Path(settings.other_repository or ours)) as entrants:
        case = await _real_case(entrants[0].http, settings)
        runners = {each.name: await each.runner(case) for each in entrants}
        bare = await bare_runners(entrants[0].http, ours, case) if settings.bare else {}
        return _rows(settings.model, await alternate(runners | bare, settings), list(bare))


async def _real_case(target: HttpTarget, settings: Settings) -> Case:
    """What this server answers is taken for right."""
    model, inputs = Model(settings.model), Inputs([Path(settings.input_data)] if settings.input_data else [])
    requests = list(requests_for(model, await target.config(model), inputs))
    answers = [await target.outputs(target.encode(model, each)) for each in requests[:CHECKED_ANSWERS]]
    return Case(model, settings.clients, requests, answers)


@contextlib.asynccontextmanager
async def _entrants(bed: Testbed, settings: Settings, ours: Path, theirs: Path) -> AsyncIterator[list[Entrant]]:
    """Started afresh for each case, so that the memory is that case's. Ours come first."""
    entering = [started(bed, mode, command, ours) for mode, command in own_commands(bed, settings.mode).items()]
    if settings.other:
        entering.append(started(bed, OTHER, shlex.split(settings.other), theirs))
    elif settings.other_url:
        entering.append(reached(OTHER, settings.other_url, settings.other_grpc_url, settings.other_pid, bed.folder))
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(each) for each in entering]


def _rows(case: str, laps: dict[str, list[Lap]], bare: Sequence[str] = ()) -> Rows:
    rows: Rows = []
    for name, own in laps.items():
        rows.append(row := {"case": case, "server": name, **figures(own)})
        if name in bare:
            continue
        row["cross-checked"] = all(lap.successes is not None for lap in own)
        if name != OTHER and OTHER in laps:
            by_round = [lap.rate / other.rate for lap, other in zip(own, laps[OTHER], strict=True)]
            row["times the other"] = round(median_rate(own) / median_rate(laps[OTHER]), 2)
            row["least and most"] = [round(min(by_round), 2), round(max(by_round), 2)]
        if bare:
            row["of the bare runtime"] = round(median_rate(own) / max(median_rate(laps[each]) for each in bare), 3)
    return rows

"""`inferbus tune` against an exhaustive grid. Both winners, and the original, are then measured afresh."""

import asyncio
import dataclasses
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from inferbus.system.errors import SetupError
from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.perf.traffic import Inputs
from inferbus_loadtest.tune.result import standing
from inferbus_loadtest.tune.rig import Job, Rig, running
from inferbus_loadtest.tune.session import run_s_for
from inferbus_loadtest.tune.space import BATCH, DELAY, INSTANCES, THREADS, Changes, described
from inferbus_loadtest.tune.trials import Trial

ORIGINAL, TUNED, GRID = "original", "tuned", "the grid's best"


class Settings(BaseModel):
    repository: Path = Field(description="a model repository, which is left as it is")
    model: str = Field(description="the model or ensemble to tune")
    step: str = Field(description="the model whose settings the grid covers")
    input_data: str = Field("", description="a file of real inputs")
    p99_ms: float = Field(100, gt=0, description="the latency limit")
    budget: float = Field(300, gt=0, description="the seconds that `tune` may take")
    batch_sizes: str = Field("1,4,32", description="of the grid")
    delays_us: str = Field("0,2000", description="of the grid")
    instances: str = Field("1,2,4", description="of the grid")
    threads: str = Field("1,2", description="of the grid")
    whole_space: bool = Field(False, description="let `tune` search all that it would by default, not just the grid")
    rounds: int = Field(5, ge=1, description="of the fresh measurements")


async def run(bed: Testbed, settings: Settings) -> Report:
    lists = {BATCH: settings.batch_sizes, DELAY: settings.delays_us, INSTANCES: settings.instances}
    job = Job(
        settings.model,
        [*bed.programs.inferbus, "serve", f"--model-repository={settings.repository}"],
        lambda name: settings.repository / name / "config.pbtxt",
        Inputs([Path(settings.input_data)] if settings.input_data else []),
        settings.p99_ms,
        run_s_for(settings.budget),
        steps=[settings.step],
        values={name: _numbers(text) for name, text in (lists | {THREADS: settings.threads}).items()},
    )
    began_at = time.monotonic()
    tuned = await _tune(bed, settings)
    tune_s = time.monotonic() - began_at
    async with running(job) as rig:
        grid = await _grid(rig)
    grid_s, best = time.monotonic() - began_at - tune_s, max(grid, key=lambda trial: trial.score)
    changes = {ORIGINAL: {}, TUNED: tuned["best"]["changes"], GRID: rig.space.changes(best.point)}
    scores = await _afresh(job, changes, settings.rounds)
    medians = {name: statistics.median_low(each) for name, each in scores.items()}
    return {
        "Searches": [
            {"search": "tune", "trials": len(tuned["trials"]), "seconds": round(tune_s)},
            {"search": "grid", "trials": len(grid), "seconds": round(grid_s)},
        ],
        f"A second with p99 within {settings.p99_ms:g} ms; a negative figure is a p99 that is over it": [
            {
                "config": name,
                "median": round(median, 1),
                "rounds": [round(score, 1) for score in scores[name]],
                "times the original": _ratio(median, medians[ORIGINAL]),
                "of the grid's best": _ratio(median, medians[GRID]),
                "changes": described(changes[name]),
            }
            for name, median in medians.items()
        ],
    }


async def _tune(bed: Testbed, settings: Settings) -> Any:
    flags = [f"--model-repository={settings.repository}", f"--output={bed.folder / 'tuned'}", "--json"]
    flags += [f"--p99={settings.p99_ms}ms", f"--time-budget={settings.budget}s"]
    flags += [f"--input-data={settings.input_data or 'random'}"]
    if not settings.whole_space:
        delays = ",".join(f"{delay}us" for delay in _numbers(settings.delays_us))
        flags += [f"--step={settings.step}", f"--batch-sizes={settings.batch_sizes}", f"--queue-delays={delays}"]
        flags += [f"--instances={settings.instances}", f"--threads={settings.threads}"]
    command = [*bed.programs.inferbus, "tune", settings.model, *flags]
    done = await asyncio.to_thread(subprocess.run, command, stdout=subprocess.PIPE)
    if done.returncode:
        raise SetupError("`inferbus tune` failed, for the reason above")
    return json.loads(done.stdout)


async def _grid(rig: Rig) -> list[Trial]:
    points, trials = rig.space.grid(), list[Trial]()
    for point in points:
        trials.append(await rig.trial(point, _callers_after(trials)))
        say(f"grid {len(trials)} of {len(points)}: {described(rig.space.changes(point))} -> {standing(trials[-1])}")
    return trials


async def _afresh(job: Job, changes: dict[str, Changes], rounds: int) -> dict[str, list[float]]:
    """On a new server, and with every step open to change."""
    trials: dict[str, list[Trial]] = {name: [] for name in changes}
    async with running(dataclasses.replace(job, steps=())) as rig:
        for number in range(rounds):
            for name in list(changes)[:: -1 if number % 2 else 1]:
                point = tuple(changes[name].get(k.model, {}).get(k.name, k.current) for k in rig.space.knobs)
                trials[name].append(await rig.trial(point, _callers_after(trials[name])))
                say(f"round {number + 1}: {name} -> {standing(trials[name][-1])}")
    return {name: [trial.score for trial in each] for name, each in trials.items()}


def _callers_after(trials: list[Trial]) -> int:
    run = trials[-1].best_run if trials else None
    return (run and run.concurrency) or 1


def _ratio(score: float, other: float) -> float | None:
    return round(score / other, 3) if min(score, other) > 0 else None


def _numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise SetupError(f"got {text!r}; expected whole numbers with commas between") from None

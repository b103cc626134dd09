"""`inferbus batch` against plain loops over ONNX Runtime on the same cores, and its memory as a file grows tenfold."""

import asyncio
import contextlib
import json
import random
import re
import resource
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from inferbus.system.errors import SetupError
from inferbus.system.host import tethered
from inferbus_loadtest.bench import Report, Rows, say
from inferbus_loadtest.bench.kit.simulated import write_simulated
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.usage import family_of

LOOPS = {"32 at a time": ("32", "given"), "one at a time": ("1", "given"), "32 at a time, by length": ("32", "sorted")}
WORDS = "the parcel came late but support sent another one within two days and it works as well as I had hoped"
TOLERANCE = 1e-3


class Settings(BaseModel):
    repository: str = Field("", description="a repository with MiniLM as the ensemble `embed`; the demo's if not given")
    texts: int = Field(5000, ge=0, description="how many texts to embed; 0 skips this part")
    texts_file: str = Field("", description="a file with a text on each line, in place of made-up ones")
    rows: int = Field(
        1_000_000, ge=0, description="rows in the larger file whose memory is measured; 0 skips this part"
    )


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_bytes: int
    own_peak_bytes: int  # without its children, whose constant size would hide its growth


async def run(bed: Testbed, settings: Settings) -> Report:
    report: Report = {}
    if settings.texts:
        report["Embedding texts, start-up included"] = await _compare_speed(bed, settings)
    if settings.rows:
        report["Peak memory"] = await _compare_memory(bed, settings.rows)
    return report


async def _compare_speed(bed: Testbed, settings: Settings) -> Rows:
    repository = Path(settings.repository or _demo_repository(bed))
    files = [next(repository.rglob(name), None) for name in ("model.onnx", "tokenizer.json")]
    if None in files:
        raise SetupError(f"{repository} has no model.onnx and tokenizer.json; give a --repository that has")
    texts = Path(settings.texts_file).read_text().splitlines() if settings.texts_file else _made_up(settings.texts)
    texts = [text for text in texts if text.strip()][: settings.texts]
    (source := bed.folder / "texts.txt").write_text("\n".join(texts))
    output, expected = bed.folder / "embeddings.jsonl", bed.folder / "embeddings.npy"
    costs = {"inferbus batch": await _cost_of("inferbus batch", _batch(bed, repository, "embed", source, output))}
    found = np.array([json.loads(line)["embedding"] for line in output.read_text().splitlines()])
    for name, style in LOOPS.items():
        loop = [sys.executable, "-m", f"{__package__}.kit.plain_loop", *files, source, expected, *style]
        costs[f"a loop, {name}"] = await _cost_of(name, loop)
        if (difference := np.abs(found - np.load(expected)).max()) > TOLERANCE:
            raise SetupError(f"the embeddings differ from the plain loop's by {difference:g}")
    ours = costs["inferbus batch"]
    return [
        {
            "way": name,
            "texts a second": round(len(texts) / cost.wall_s, 1),
            "CPU seconds": round(cost.cpu_s, 1),
            "batch's share of its speed": round(cost.wall_s / ours.wall_s, 2),
            "the same by CPU time": round(cost.cpu_s / ours.cpu_s, 2),
        }
        for name, cost in costs.items()
    ]


async def _compare_memory(bed: Testbed, rows: int) -> Rows:
    """With a model that takes no time, since a million texts would take an hour."""
    write_simulated(bed.repository, "instant", batch_ms=0, row_ms=0, max_batch_size=256)
    costs = {}
    for count in (rows // 10, rows):
        source, output = bed.folder / f"{count}.jsonl", bed.folder / f"{count}-out.jsonl"
        with source.open("w") as file:
            file.writelines(f'{{"id": {n}, "note": "{WORDS}", "X": {n}}}\n' for n in range(count))
        costs[count] = await _cost_of(f"{count} rows", _batch(bed, bed.repository, "instant", source, output))
        with output.open() as file:
            if sum(json.loads(line)["Y"] == 2 * number for number, line in enumerate(file)) != count:
                raise SetupError(f"some of {count} rows came back wrong, or not at all")
    return [
        {
            "rows": count,
            "rows a second": round(count / cost.wall_s),
            "MiB with the model's process": round(cost.peak_bytes / 2**20, 1),
            "times the smaller": round(cost.peak_bytes / costs[rows // 10].peak_bytes, 3),
            "MiB without": round(cost.own_peak_bytes / 2**20, 1),
            "times its smaller": round(cost.own_peak_bytes / costs[rows // 10].own_peak_bytes, 3),
        }
        for count, cost in costs.items()
    ]


def _batch(bed: Testbed, repository: Path, model: str, source: Path, output: Path) -> list[object]:
    return [*bed.programs.inferbus, "batch", model, source, "-o", output, "--model-repository", repository, "--quiet"]


async def _cost_of(name: str, command: Sequence[object]) -> Cost:
    say(f"running {name}")
    cpu_before_s, began, peaks = _children_cpu_s(), time.monotonic(), dict[int, int]()
    with subprocess.Popen(tethered(list(map(str, command)))) as child:
        ended = asyncio.create_task(asyncio.to_thread(child.wait))
        while not (await asyncio.wait([ended], timeout=0.25))[0]:
            peaks |= _peak_bytes_under(child.pid)
    if child.returncode:
        raise SetupError(f"{name} failed, for the reason above")
    return Cost(
        time.monotonic() - began, _children_cpu_s() - cpu_before_s, sum(peaks.values()), peaks.get(child.pid, 0)
    )


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _peak_bytes_under(pid: int) -> dict[int, int]:
    peaks = {}
    for process in family_of(pid):
        with contextlib.suppress(OSError):
            if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                peaks[process.pid] = int(found[1]) * 1024
    return peaks


def _demo_repository(bed: Testbed) -> str:
    say("building the demo's repository")
    printed = subprocess.run([*bed.programs.inferbus, "demo"], stdout=subprocess.PIPE, text=True).stdout
    if not (found := re.search(r"serve --model-repository (.*)", printed)):
        raise SetupError("`inferbus demo` failed, for the reason above; give a --repository")
    return shlex.split(found[1])[0]


def _made_up(count: int) -> list[str]:
    """Mostly short, with a long tail, as messages are."""
    dice = random.Random(1)
    lengths = (min(110, 3 + round(dice.lognormvariate(3, 0.7))) for _ in range(count))
    return [" ".join(dice.choices(WORDS.split(), k=length)) for length in lengths]

"""`inferbus tune`."""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import uvloop

from inferbus.config.rules import MAX_INSTANCES
from inferbus.system.errors import LoadError, SetupError, quoted
from inferbus.system.host import usable_memory_bytes
from inferbus.system.sizes import read_size
from inferbus_cli import OWN_COMMAND
from inferbus_cli.settings import load_flags
from inferbus_cli.settings.load_flags import duration, say, whole
from inferbus_cli.tables import printable, table_of
from inferbus_loadtest.tune import files
from inferbus_loadtest.tune.report import report_html
from inferbus_loadtest.tune.result import Result
from inferbus_loadtest.tune.rig import Job, running
from inferbus_loadtest.tune.session import run_s_for, tune
from inferbus_loadtest.tune.space import BATCH, DELAY, INSTANCES, THREADS
from inferbus_workers.repository.folders import find_models, read_model

DEFAULT_BUDGET_S = 300
MEMORY_SHARE = 0.8  # of what is free, by default
ENDING_S = 1  # of the budget, for stopping the server and writing the files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a model, or an ensemble whose steps are tuned")
    add("--model-repository", type=Path, action="append", required=True, metavar="DIR", help="may be repeated")
    add("--model-config-name", default="", metavar="NAME", help="tune configs/NAME.pbtxt, where a model has one")
    add("--p99", type=duration(), metavar="TIME", help="the latency limit, as 50ms (default: none)")
    load_flags.add_input_flags(parser)
    add("--time-budget", type=duration(), default=DEFAULT_BUDGET_S, metavar="TIME", help="for it all (default: 5m)")
    add("--memory-budget", type=_size, metavar="SIZE", help="for the server's RAM (default: 80%% of what is free)")
    add("--step", action="append", default=[], metavar="MODEL", help="change only this model; may be repeated")
    for flag, name, read, what in (
        ("--batch-sizes", BATCH, whole(1, 2**20), "batch sizes"),
        ("--queue-delays", DELAY, lambda text: round(duration(zero_too=True)(text) * 1e6), "delays, as 0,500us,2ms"),
        ("--instances", INSTANCES, whole(1, MAX_INSTANCES), "counts of instances"),
        ("--threads", THREADS, whole(0, 1024), "counts of threads; 0 is the backend's default"),
    ):
        add(flag, dest=f"try_{name}", type=_list_of(read), metavar="A,B", help=f"try only these {what}")
    add("--server-flag", action="append", default=[], metavar="FLAG", help="for `serve`, as --server-flag=--gpus=1")
    add("--apply", action="store_true", help="replace config.pbtxt, and keep a copy of the old one")
    add("--output", type=Path, metavar="DIR", help="write tuned configs under this folder, not beside the originals")
    add("--report", type=Path, metavar="FILE", help="(default: MODEL-tuning.html, here or in --output)")
    add("--json", action="store_true", help="print the result as JSON")


def run(flags: argparse.Namespace) -> None:
    began_at = time.monotonic() - ENDING_S
    load_flags.allow_many_connections()
    try:
        job = _job(flags)
        report = flags.report or (flags.output or Path()) / f"{flags.model}-tuning.html"
        _require_writable(report, "--report")
        result = uvloop.run(_tune(job, flags, began_at))
        written = {name: files.tuned_path(edit.file, name, flags.output) for name, edit in result.edits.items()}
        if not flags.json:
            print(_as_text(result))
        lines = list(_write(result, written, report, flags))
    except (LoadError, OSError) as error:
        raise SetupError(str(error)) from None
    if flags.json:
        paths = {name: str(path) for name, path in written.items()}
        print(json.dumps(result.as_json() | {"written": paths, "report": str(report)}))
    print("", *map(printable, lines), sep="\n", file=sys.stderr if flags.json else sys.stdout)


def _job(flags: argparse.Namespace) -> Job:
    models = find_models(flags.model_repository)
    if stray := [name for name in (flags.model, *flags.step) if name not in models]:
        raise SetupError(f"there is no model {quoted(stray[0])}; the repository has {quoted(list(models))}")
    serve = [*OWN_COMMAND, "serve", "--ephemeral", *(f"--model-repository={path}" for path in flags.model_repository)]
    serve += [f"--model-config-name={flags.model_config_name}", *flags.server_flag]
    return Job(
        flags.model,
        serve,
        lambda name: read_model(name, models[name], config_name=_config_name_in(serve))[-1].config_path,
        load_flags.inputs_for(flags.model, [flags.model], flags),
        limit_ms=round(flags.p99 * 1000, 6) if flags.p99 else math.inf,
        run_s=run_s_for(flags.time_budget),
        memory_bytes=flags.memory_budget
        or MEMORY_SHARE * min(psutil.virtual_memory().available, usable_memory_bytes()),
        steps=flags.step,
        values={name: getattr(flags, f"try_{name}") or () for name in (BATCH, DELAY, INSTANCES, THREADS)},
    )


def _config_name_in(serve: list[str]) -> str:
    """As the server reads it, since a --server-flag may give it too."""
    parser = argparse.ArgumentParser("inferbus tune", add_help=False, allow_abbrev=False)
    parser.add_argument("--model-config-name")
    return str(parser.parse_known_args(serve)[0].model_config_name)


async def _tune(job: Job, flags: argparse.Namespace, began_at: float) -> Result:
    say("starting a server")
    async with running(job) as rig:
        load_flags.check_shapes_are_used(flags, [rig.traffic])
        for name, file in rig.files.items():
            _require_writable(file.resolve() if flags.apply else files.tuned_path(file, name, flags.output), "--output")
        return await tune(rig, began_at, flags.time_budget, say)


def _write(result: Result, written: dict[str, Path], report: Path, flags: argparse.Namespace) -> Iterator[str]:
    """Gives a line for each file. Where a config is applied, that changes its path in `written`."""
    applies = flags.apply and all(map(files.is_untouched, result.edits.values()))
    if flags.apply and not applies:
        yield "A config was edited during the search, so nothing is replaced."
    for name, edit in result.edits.items():
        if applies:
            kept, written[name] = files.apply(edit), edit.file
            yield f"Wrote {edit.file}" + (f", and kept the old one as {kept.name}" if kept else "")
        else:
            files.write_tuned(edit, written[name])
            yield f"Wrote {written[name]}; to use it, put it in place of {edit.file.name}"
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(report_html(result), "utf-8", "replace")
    yield f"The report is {report}"


def _require_writable(path: Path, flag: str) -> None:
    """Before the search, so that its minutes are not lost."""
    folder = next(each for each in path.absolute().parents if each.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SetupError(f"cannot write {path}; name another place in {flag}")


def _as_text(result: Result) -> str:
    parts = [[printable(result.verdict)], table_of(result.comparison())]
    parts += [table_of(result.changes())] * bool(result.edits) + [[printable(f"note: {n}") for n in result.notes()]]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _list_of(read: Callable[[str], int]) -> Callable[[str], list[int]]:
    return lambda text: [read(part) for part in text.split(",")]


def _size(text: str) -> int:
    try:
        return max(1, read_size(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"got {quoted(text)}; {error}") from None

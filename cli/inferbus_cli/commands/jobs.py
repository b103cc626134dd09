"""`inferbus jobs`: submits a file's rows as a durable job, and follows it."""

import argparse
import hashlib
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from inferbus.caller import Caller
from inferbus.config.as_json import config_to_json
from inferbus.config.text import parse_config, read_text
from inferbus.description import Description, Port, describe, describe_all, describe_called, pins_of
from inferbus.jobs.clients import Jobs
from inferbus.jobs.producer import Producer
from inferbus.jobs.records import DEFAULT_KEEP_S, Job
from inferbus.jobs.rows import result_as_json
from inferbus.mapping.rows import check_takes_rows
from inferbus.protocol.pins import joint_fingerprint
from inferbus.system.errors import Code, InferError, LoadError, SetupError
from inferbus.system.loop_thread import LoopThread
from inferbus_cli.batch import SOME_ROWS_FAILED
from inferbus_cli.batch.columns import Columns
from inferbus_cli.batch.engine import on_thread
from inferbus_cli.batch.progress import Progress
from inferbus_cli.batch.reading import add_reading_flags, check_input, read_columns
from inferbus_cli.launch.connect import add_broker_flags, connected_bus, nats_url
from inferbus_cli.settings.flags import add_actions
from inferbus_cli.tables import table_of

DESCRIBE_TIMEOUT_S = 120  # the model may have to load
BRIEF_TIMEOUT_S = 3  # with --config, when it may have no worker

_ACTIONS = {
    "submit": "Store a file's rows as a job, and print its id. Run it again to resume.",
    "status": "Show how far a job is.",
    "results": "Print a job's results as JSON Lines, in order, as they come. Exits with 3 if some rows failed.",
    "cancel": "Drop a job's unanswered rows.",
    "list": "List the jobs that have not expired.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, action in add_actions(parser, _ACTIONS).items():
        add = action.add_argument
        if name == "submit":
            add("model")
            add_reading_flags(action)
            add("--key", help="the same key gives the same job (default: made from the model and the rows)")
            add("--model-version", type=int, metavar="N", help="the version (default: the one that live requests get)")
            add("--only", action="append", default=[], metavar="OUTPUT", help="an output to keep; may be repeated")
            add("--keep-secs", type=float, default=DEFAULT_KEEP_S, metavar="S", help="of results (default: a week)")
            add("--traceparent", default="", metavar="HEADER", help="a W3C trace for the rows to continue")
            add("--config", type=Path, metavar="FILE", help="the model's config.pbtxt, if it has no worker to ask")
        elif name != "list":
            add("id")
        if name == "results":
            add("--start", type=int, default=0, metavar="ROW", help="the first row to print, from 0")
            add("--no-wait", action="store_true", help="print only what has been answered")
        else:
            add("--json", action="store_true", help="print JSON")
        add("--tenant", metavar="NAME", help="whose jobs, for a NATS user that may use any (default: the user's own)")
        add_broker_flags(action, redis=False)


def run(flags: argparse.Namespace) -> None:
    try:
        nats_url(flags)
    except SetupError as error:
        raise SetupError(f"{error}; `inferbus serve` keeps no jobs") from None
    with on_thread(connected_bus(flags)) as (bus, thread):

        async def producer() -> Producer:
            return Producer(bus, flags.tenant)

        jobs = Jobs(producer, thread)
        if flags.action == "submit":
            model = _description(flags, caller := Caller(bus), thread)
            job = _submit(jobs, flags, model, lambda job: thread.run(_is_current(flags, caller, job)))
            print(_as_json(job) if flags.json else job.id)
        elif flags.action == "results":
            _print_results(jobs, flags)
        elif flags.action == "list":
            listed = jobs.list()
            print(_as_json(listed) if flags.json else _as_table(*listed) if listed else "there are no jobs")
        else:
            job = (jobs.status if flags.action == "status" else jobs.cancel)(flags.id)
            print(_as_json(job) if flags.json else _as_table(job))


def _description(flags: argparse.Namespace, caller: Caller, thread: LoopThread) -> Description:
    check_input(flags)
    try:
        if flags.config is None:
            return thread.run(describe(caller, flags.model, flags.model_version, DESCRIBE_TIMEOUT_S))
        config = config_to_json(parse_config(read_text(flags.config), str(flags.config)))
    except LoadError as error:
        raise SetupError(f"cannot read --config: {error}") from None
    except InferError as error:
        if error.code not in (Code.NOT_FOUND, Code.UNAVAILABLE):
            raise
        raise SetupError(f"{error}. For a job that waits for it, pass the model's config.pbtxt as --config") from None
    if not config["input"]:
        raise SetupError(f"{flags.config} names no inputs, so the columns cannot be matched to them; add them")
    inputs, outputs = (tuple(map(Port.of, config[side])) for side in ("input", "output"))
    return Description(flags.model, config["max_batch_size"], inputs, outputs)


async def _is_current(flags: argparse.Namespace, caller: Caller, job: Job) -> bool | None:
    """Whether all its results are those of the models that serve now. None if no worker can tell."""
    if not job.fingerprint:
        return not job.answered or None
    timeout_s = BRIEF_TIMEOUT_S if flags.config else DESCRIBE_TIMEOUT_S
    try:
        models = await describe_all(
            caller, await describe(caller, flags.model, flags.model_version, timeout_s), timeout_s
        )
        pins = pins_of(models | await describe_called(caller, {*job.runs} - models.keys(), timeout_s))
    except InferError:
        return None
    return joint_fingerprint(pins) == job.fingerprint if all(pin.fingerprint for pin in pins.values()) else None


def _key_for(jobs: Jobs, identity: object, is_current: Callable[[Job], bool | None]) -> str:
    """That of the job which has these rows and is still current, or else a new one."""
    stem = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    earlier = {job.key: job for job in jobs.list() if job.key.partition("-")[0] == stem}
    current = (key for key, job in earlier.items() if is_current(job))
    numbered = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
    return next(itertools.chain(current, (key for key in numbered if key not in earlier)))


def _submit(jobs: Jobs, flags: argparse.Namespace, model: Description, is_current: Callable[[Job], bool | None]) -> Job:
    check_takes_rows(model, flags.only if model.outputs else ())
    with read_columns(flags, model) as columns, Progress(columns.table.count, 0, 0, quiet=False) as progress:
        sources = {port.name: names for port, names in columns.sources.items()}
        identity = (flags.model, flags.model_version, flags.only, columns.table.digest(), sources, columns.decimal)
        job = jobs.submit(
            flags.model,
            _rows(columns, progress),
            key=flags.key or _key_for(jobs, (*identity, flags.encoding), is_current),
            outputs=flags.only,
            version=flags.model_version,
            keep_s=flags.keep_secs,
            traceparent=flags.traceparent,
        )
    print(f"the job has {job.rows:,} rows, was made at {_time(job.created_at)}, and is {job.state}", file=sys.stderr)
    if flags.key and is_current(job) is False:
        raise SetupError(
            f"job {job.id} has this key, and was scored by version {job.version} of the model as it was then; "
            "`inferbus jobs results` still gives its results. To score the rows afresh, give another --key or none"
        )
    return job


def _rows(columns: Columns, progress: Progress) -> Iterator[object]:
    for record in columns.table.records():
        try:
            yield columns.inputs(record)
        except InferError as error:
            progress.report(problem := f"{columns.table.describe_place(record.place)}: {error.message}")
            yield InferError(error.code, problem)
        progress.done += 1


def _print_results(jobs: Jobs, flags: argparse.Namespace) -> None:
    if flags.start < 0:
        raise SetupError(f"--start is {flags.start}; expected 0 or more")
    failed = 0
    for result in jobs.results(flags.id, start=flags.start, wait=not flags.no_wait):
        print(json.dumps(result_as_json(result)), flush=True)
        failed += result.error is not None
    if failed:
        print(f"{failed:,} failed, and have their errors in place of outputs", file=sys.stderr)
        sys.exit(SOME_ROWS_FAILED)


def _as_json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=2)


def _as_table(*jobs: Job) -> str:
    rows = [
        {name.upper(): getattr(job, name) for name in ("id", "model", "state", "rows", "answered", "failed")}
        | {"VERSION": "-" if job.version is None else job.version}
        | {"CREATED": _time(job.created_at), "EXPIRES": _time(job.expires_at), "KEY": job.key}
        for job in jobs
    ]
    return "\n".join(table_of(rows))


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"

"""`inferbus perf`."""

import argparse
import contextlib
import csv
import dataclasses
import json
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import uvloop

from inferbus.system.errors import SetupError
from inferbus_cli.http_client import add_server_flags, credentials_from, tls_from, url_from
from inferbus_cli.settings import load_flags
from inferbus_cli.settings.brokers import NatsSettings
from inferbus_cli.settings.flags import add_flags
from inferbus_cli.settings.load_flags import duration, levels, number, say, whole
from inferbus_cli.tables import printable, table_of
from inferbus_loadtest.perf import tables
from inferbus_loadtest.perf.measure import measure
from inferbus_loadtest.perf.over_http import HttpTarget
from inferbus_loadtest.perf.runs import Load, Run
from inferbus_loadtest.perf.target import Access, Model, Target
from inferbus_loadtest.perf.traffic import prepare_traffic
from inferbus_loadtest.perf.windows import Rule

DEFAULT_GRPC_URL = "127.0.0.1:8001"
MAX_RATE = 1_000_000

_BY_SCHEME = {"grpc": "grpc", "grpcs": "grpc", "nats": "nats", "tls": "nats"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, load = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("models", nargs="+", metavar="MODEL", help="several get the same load each, all at once")
    add("--protocol", type=str.lower, choices=["http", "grpc", "nats"], help="(default: the URL's, or http)")
    add("--model-version", type=whole(0, 10**18), metavar="N", help="(default: the one that answers unless asked)")
    load(
        "--concurrency",
        type=levels(whole(1, load_flags.MAX_CONCURRENCY)),
        metavar="LEVELS",
        help="callers in a closed loop: 8, or 1,4,6, or 1:32 by doubling, or 2:10:2 by steps (default: 1)",
    )
    load("--rate", type=levels(number(0.01, MAX_RATE)), metavar="LEVELS", help="requests a second in an open loop")
    add("--arrivals", choices=["poisson", "even"], default="poisson", help="of an open loop (default: poisson)")
    load_flags.add_input_flags(parser)
    add("--warm-up", type=duration(zero_too=True), default=Rule.warm_up_s, metavar="TIME", help="(default: 1s)")
    add("--window", type=duration(), default=Rule.window_s, metavar="TIME", help="three must agree (default: 1s)")
    add("--stability", type=number(0, 1000), default=10, metavar="PERCENT", help="how closely (default: 10)")
    add("--max-time", type=duration(), metavar="TIME", help="for each level (default: 15 windows)")
    add("--timeout", type=duration(), default=Rule.timeout_s, metavar="TIME", help="for answers (default: 60s)")
    add("--csv", type=Path, metavar="FILE", help="also write the runs to this file; - prints them so")
    add("--json", action="store_true", help="print a list of runs as JSON")
    add_flags(parser, NatsSettings)
    add_server_flags(parser)


def run(flags: argparse.Namespace) -> None:
    load_flags.allow_many_connections()
    runs: list[Run] = []
    with contextlib.ExitStack() as stack:
        try:
            to_file = flags.csv and str(flags.csv) != "-"
            sheet = stack.enter_context(flags.csv.open("w", newline="", encoding="utf-8")) if to_file else sys.stdout
        except OSError as error:
            raise SetupError(f"cannot write {flags.csv}: {error.strerror}") from None
        try:
            uvloop.run(_sweep(flags, runs))
        finally:  # after Ctrl-C, the levels that ended are still worth having
            if runs and flags.csv and (to_file or not flags.json):
                rows = [tables.flat(each) for each in runs]
                writer = csv.DictWriter(sheet, list(dict.fromkeys(name for row in rows for name in row)))
                writer.writeheader()
                writer.writerows(rows)
            if runs and flags.json:
                print(json.dumps([dataclasses.asdict(each) for each in runs]))
            elif runs and (to_file or not flags.csv):
                print(_as_text(runs))


async def _sweep(flags: argparse.Namespace, runs: list[Run]) -> None:
    most_s = flags.max_time or Rule.most_s * flags.window / Rule.window_s
    rule = Rule(flags.warm_up, flags.window, tolerance=flags.stability / 100, most_s=most_s, timeout_s=flags.timeout)
    loads = [Load(rate=rate, even=flags.arrivals == "even") for rate in flags.rate or ()]
    version = "" if flags.model_version is None else str(flags.model_version)
    async with _target(flags) as target:
        traffic = []
        for name in dict.fromkeys(flags.models):
            inputs = load_flags.inputs_for(name, flags.models, flags)
            traffic.append(await prepare_traffic(target, Model(name, version), inputs, flags.timeout))
        load_flags.check_shapes_are_used(flags, traffic)
        for each in traffic:
            for note in each.notes:
                say(f"note: {each.model}: {note}")
        for load in loads or [Load(callers) for callers in flags.concurrency or [1]]:
            runs += (measured := await measure(target, traffic, load, rule))
            for run in measured:
                say(tables.progress(run))
            if silent := [run for run in measured if run.failed and not run.requests]:
                raise SetupError(f"every request failed: {next(iter(silent[0].errors))}")


@contextlib.asynccontextmanager
async def _target(flags: argparse.Namespace) -> AsyncIterator[Target]:
    url = flags.url or ""
    protocol = flags.protocol or _BY_SCHEME.get(url.partition("://")[0], "nats" if flags.nats else "http")
    if protocol == "nats":
        from inferbus_cli.launch.connect import connected_bus
        from inferbus_loadtest.perf.over_nats import NatsTarget

        flags.nats = flags.nats or (url if "://" in url else url and f"nats://{url}") or None
        async with connected_bus(flags) as bus:
            yield NatsTarget(bus, flags.timeout)
        return
    given = credentials_from(flags)
    access = Access(given.api_key, tls_from(given), given.ca_file, given.cert_file, given.key_file)
    target: Target
    if protocol == "grpc":
        from inferbus_loadtest.perf.over_grpc import GrpcTarget

        target = GrpcTarget(url or DEFAULT_GRPC_URL, access)
    else:
        target = HttpTarget(url_from(flags), access)
    try:
        yield target
    finally:
        await target.close()


def _as_text(runs: Sequence[Run]) -> str:
    parts = [table_of([tables.summary(run) for run in runs])]
    if stages := [row for run in runs for row in tables.stages(run)]:
        parts.append(["Where the time went, as means", *table_of(stages)])
    parts.append([printable(line) for line in tables.warnings(runs)])
    return "\n\n".join("\n".join(lines) for lines in parts if lines)

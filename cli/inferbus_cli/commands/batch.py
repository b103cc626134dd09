"""`inferbus batch`: runs a model on every row of a file."""

import argparse
import contextlib
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from inferbus.caller import Caller
from inferbus.description import describe, describe_all, describe_called
from inferbus.mapping.feeding import feed
from inferbus.mapping.mapper import Mapper
from inferbus.mapping.options import MapOptions
from inferbus.mapping.rows import check_takes_rows
from inferbus.protocol.messages import DEFAULT_TIMEOUT_S
from inferbus.protocol.pins import ReplacedError
from inferbus.protocol.traces import Trace
from inferbus.system.errors import InferError, SetupError
from inferbus.system.loop_thread import LoopThread
from inferbus_cli.batch import SOME_ROWS_FAILED
from inferbus_cli.batch.columns import Columns
from inferbus_cli.batch.engine import chosen_bus, on_thread
from inferbus_cli.batch.layout import Layout, Line
from inferbus_cli.batch.output import Destination, Output, add_writing_flags, written
from inferbus_cli.batch.progress import Progress, duration
from inferbus_cli.batch.reading import add_reading_flags, check_input, read_columns
from inferbus_cli.launch.lifecycle import settle_heap
from inferbus_cli.settings.brokers import NatsSettings
from inferbus_cli.settings.flags import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    add_reading_flags(parser)
    add_writing_flags(parser)
    add = parser.add_argument_group("running").add_argument
    add("--model-repository", action="append", metavar="DIR", help="run the model here, with no cluster")
    add("--ephemeral", action="store_true", help="with --model-repository, disregard the rollbacks on this machine")
    add("--model-version", type=int, metavar="N", help="the version (default: the one that live requests get)")
    add("--only", action="append", default=[], metavar="OUTPUT", help="an output to write; may be repeated")
    add("--batch-size", type=int, metavar="N", help="rows in a request (default: by the model's speed)")
    add("--foreground", action="store_true", help="compete with live requests, rather than yield to them")
    add("--timeout-secs", type=float, default=DEFAULT_TIMEOUT_S, metavar="S", help="wait for an answer (default: 300)")
    add("--traceparent", default="", metavar="HEADER", help="a W3C trace for the rows to continue")
    add("--quiet", action="store_true", help="show no progress")
    add_flags(parser, NatsSettings)
    parser.epilog = "Run the same command again to resume. It exits with 3 if some rows failed."


def run(flags: argparse.Namespace) -> None:
    if flags.model_repository and flags.nats:
        raise SetupError("give --model-repository or --nats, not both")
    check_input(flags)
    to, began = Destination(flags), time.monotonic()
    if os.path.exists(flags.input) and any(own.exists() and own.samefile(flags.input) for own in (to.path, to.partial)):
        raise SetupError(f"{flags.input} is both the input and the output; choose another name with -o")
    options = MapOptions(
        outputs=tuple(dict.fromkeys(flags.only)),
        version=flags.model_version,
        batch_size=flags.batch_size,
        background=not (flags.foreground or flags.model_repository),
        timeout_s=flags.timeout_secs,
        trace=Trace.read(flags.traceparent),
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that what is done is saved
    with on_thread(chosen_bus(flags)) as (bus, thread):
        model = thread.run(describe(caller := Caller(bus), flags.model, options.version, options.timeout_s))
        models = thread.run(describe_all(caller, model, options.timeout_s))
        check_takes_rows(model, options.outputs)
        called = thread.run(describe_called(caller, to.earlier_models() - models.keys(), options.timeout_s))
        with (
            read_columns(flags, model, (to.path, to.partial)) as columns,
            written(
                to, Layout.of(model, options.outputs, columns), _identity(flags, columns), models, called
            ) as output,
        ):
            if not output.was_finished:
                _run_rows(flags, Mapper(caller, model, options, output.pins), thread, columns, output)
    failed = f"; {output.failed:,} failed, and have their errors there" if output.failed else ""
    took = "an earlier run" if output.was_finished else duration(time.monotonic() - began)
    print(f"wrote {output.rows:,} row{'s' * (output.rows != 1)} to {to.path} in {took}{failed}", file=sys.stderr)
    if output.failed:
        sys.exit(SOME_ROWS_FAILED)


def _identity(flags: argparse.Namespace, columns: Columns) -> dict[str, str]:
    sources = {port.name: names for port, names in columns.sources.items()}
    return {
        "model": flags.model,
        "model version": str(flags.model_version),
        "input": columns.table.digest(),
        "reading of the input": repr(
            (sources, columns.decimal, flags.encoding, columns.table.delimiter, columns.table.count)
        ),
    }


def _run_rows(flags: argparse.Namespace, mapper: Mapper, thread: LoopThread, columns: Columns, output: Output) -> None:
    table = columns.table
    waiting: deque[tuple[int | str, dict[str, Any]]] = deque()  # what each unanswered row carries

    def rows() -> Iterator[object]:
        for record in table.records(skip=output.rows):
            waiting.append((record.place, columns.carried(record)))
            try:
                yield columns.inputs(record)
            except InferError as error:
                yield error

    if output.rows:
        print(f"resuming after row {output.rows:,} of {table.count:,}", file=sys.stderr)
    settle_heap()
    try:
        with (
            Progress(table.count, output.rows, output.failed, flags.quiet) as progress,
            contextlib.closing(feed(mapper, rows(), thread)) as results,
        ):
            for result in results:
                place, carried = waiting.popleft()
                if error := f"{table.describe_place(place)}: {result.error.message}" if result.error else "":
                    progress.report(f"{flags.input}, {error}")
                if mapper.pins is not output.pins:
                    output.pin(mapper.pins)
                output.add(Line(carried, result.outputs, error, result.version))
                progress.done += 1
    except ReplacedError as error:
        raise SetupError(
            f"stopped after row {output.rows:,} of {table.count:,}: {error}; "
            "run this again with --overwrite to score every row with the model that serves now"
        ) from None
    except BaseException:
        print(f"stopped after row {output.rows:,} of {table.count:,}; run this again to resume", file=sys.stderr)
        raise
    if output.rows != table.count:
        raise SetupError(f"{flags.input} changed while it was read; run this again with --overwrite")

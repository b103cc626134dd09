"""`inferbus bench`."""

import argparse
import importlib
import pkgutil
import tempfile
from pathlib import Path
from types import ModuleType

import orjson
import uvloop
from pydantic import BaseModel

from inferbus_cli import OWN_COMMAND
from inferbus_cli.launch.local_brokers import require_programs
from inferbus_cli.settings.flags import add_flags, read_settings
from inferbus_cli.settings.load_flags import allow_many_connections
from inferbus_cli.tables import table_of
from inferbus_loadtest import bench
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.members import Programs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [module.name for module in pkgutil.iter_modules(bench.__path__) if not module.ispkg]
    parser.add_argument("name", choices=names)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the benchmark's own; see `inferbus bench NAME --help`")


def run(flags: argparse.Namespace) -> None:
    benchmark = importlib.import_module(f"{bench.__name__}.{flags.name}")
    parser = argparse.ArgumentParser(f"inferbus bench {flags.name}", description=benchmark.__doc__)
    add_flags(parser, benchmark.Settings)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.epilog = None
    own = parser.parse_args(flags.flags)
    allow_many_connections()
    report = uvloop.run(_measure(benchmark, read_settings(benchmark.Settings, own, {})))
    if own.json:
        print(orjson.dumps(report).decode())  # a figure that is NaN becomes null
    else:
        print("\n\n".join("\n".join([title, *table_of(rows)]) for title, rows in report.items()))


async def _measure(benchmark: ModuleType, settings: BaseModel) -> bench.Report:
    brokers = require_programs() if getattr(benchmark, "USES_BROKERS", True) else ("", "")
    with tempfile.TemporaryDirectory(prefix="inferbus-bench-") as folder:
        async with Testbed(Programs(OWN_COMMAND, *brokers), Path(folder)) as bed:
            report: bench.Report = await benchmark.run(bed, settings)
    return report

"""`inferbus audit`: prints the control actions that a cluster's registry has kept."""

import argparse
import asyncio
import json
from fnmatch import fnmatchcase

import msgspec

from inferbus.registry import audit
from inferbus.registry.redis import RedisRegistry
from inferbus.system.errors import SetupError
from inferbus.system.logs import on_one_line
from inferbus_cli.launch.connect import add_broker_flags, redis_url
from inferbus_cli.tables import as_table

_COLUMNS = ("time", "who", "source", "action", "target", "outcome", "detail")
_FILTERS = ("who", "action", "target", "outcome")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_broker_flags(parser, nats=False)
    for name in _FILTERS:
        parser.add_argument(f"--{name}", default="*", metavar="PATTERN", help=f"only records whose {name} matches")
    parser.add_argument("--last", type=int, default=100, metavar="N", help="how many to show; 0 is all (default: 100)")
    parser.add_argument("--json", action="store_true", help="print the records as JSON")


def run(flags: argparse.Namespace) -> None:
    if flags.last < 0:
        raise SetupError(f"--last is {flags.last}; expected 0 or more")
    try:
        url = redis_url(flags)
    except SetupError as error:
        raise SetupError(f"{error}; under `serve`, read the log") from None
    records = [msgspec.structs.asdict(record) for record in asyncio.run(_read(url))]
    chosen = [row for row in records if all(fnmatchcase(row[name], getattr(flags, name)) for name in _FILTERS)]
    shown = chosen[-flags.last :]
    if flags.json:
        print(json.dumps(shown, indent=2))
    else:
        rows = ([on_one_line(row[name]) for name in _COLUMNS] for row in shown)
        print("\n".join(as_table([[name.upper() for name in _COLUMNS], *rows])))


async def _read(url: str) -> list[audit.Record]:
    registry = RedisRegistry(url)
    try:
        return await audit.read(registry)
    finally:
        await registry.close()

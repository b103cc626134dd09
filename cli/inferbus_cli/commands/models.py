"""`inferbus models`: pushes models to a fleet, lists them, and removes them."""

import argparse
import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import uvloop
from tqdm import tqdm

from inferbus.bus.nats.content import NatsContentStore
from inferbus.bus.nats.link import Link
from inferbus.registry import audit
from inferbus.registry.base import Registry
from inferbus.registry.catalog import ready_versions
from inferbus.registry.records import ModelRecord
from inferbus.system.errors import LoadError, SetupError, quoted
from inferbus_cli.launch.connect import add_broker_flags, connected_registry, nats_url
from inferbus_cli.settings.flags import add_actions
from inferbus_cli.tables import printable, table_of
from inferbus_workers.repository.folders import find_models, layout_of, read_model
from inferbus_workers.sources import checksums, pushing
from inferbus_workers.sources.manifest import describe, is_plain_name
from inferbus_workers.sources.pushed import INDEX, read_index

_FIRST_CONTACT_S = 2
_ACTIONS = {
    "push": "Send models to the fleet, and wait until its workers have loaded them.",
    "list": "List the pushed models.",
    "remove": "Take pushed models out of the fleet.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    push, listing, remove = add_actions(parser, _ACTIONS).values()
    push.add_argument("folder", metavar="DIR", help="one model's folder, or a repository of them")
    push.add_argument(
        "--timeout-secs", type=float, default=3600, metavar="SECS", help="how long workers may load (default: 3600)"
    )
    push.add_argument("--allow-unserved", action="store_true", help="keep a model that no running worker is suited to")
    listing.add_argument("--json", action="store_true", help="print them as JSON")
    remove.add_argument("names", nargs="+", metavar="NAME", help="a pushed model")
    for action in (push, listing, remove):
        add_broker_flags(action)


def run(flags: argparse.Namespace) -> None:
    try:
        uvloop.run({"push": _push, "list": _list, "remove": _remove}[flags.action](flags))
    except LoadError as error:
        raise SetupError(str(error)) from None


@contextlib.asynccontextmanager
async def _fleet(flags: argparse.Namespace) -> AsyncIterator[tuple[Registry, NatsContentStore, str]]:
    content = NatsContentStore(Link(nats_url(flags)))
    async with connected_registry(flags) as registry:
        try:
            yield registry, content, await content.read_index(_FIRST_CONTACT_S)
        finally:
            await content.close()


@contextlib.asynccontextmanager
async def _recording(registry: Registry, action: str, names: Iterable[str]) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as records:
        for name in names:
            await records.enter_async_context(audit.recording(registry, audit.command_line_user(), action, name))
        yield


async def _push(flags: argparse.Namespace) -> None:
    parcels = {name: await _parcel(name, folder) for name, folder in _models_in(Path(flags.folder)).items()}
    size = sum(parcel.listing.size for parcel in parcels.values())
    async with _fleet(flags) as (registry, content, _), _recording(registry, "model.push", parcels):
        every_s = 0.1 if sys.stderr.isatty() else 10  # a log gets a line now and then
        with tqdm(total=size, desc="sending", unit="B", unit_scale=True, mininterval=every_s, delay=0.2) as bar:

            def advance(count: int) -> None:
                bar.update(count)
                if bar.n >= size:
                    bar.close()

            workers = await pushing.push(
                registry, content, parcels, advance, flags.timeout_secs, not flags.allow_unserved
            )
    sent = min(size, content.sent_bytes)  # which counts manifests too
    print(f"pushed {printable(', '.join(parcels))}: {_shown(size)}, of which {_shown(sent)} had to be sent")
    if not workers:
        print("no worker is running, so nothing has tried to load it", file=sys.stderr)
    for name in parcels if workers else ():
        serving = pushing.count_serving(registry, name)
        print(f"{printable(name)}: served by {serving} of {workers} worker{'s' * (workers != 1)}")


def _models_in(folder: Path) -> dict[str, Path]:
    layout = layout_of(folder)
    holds_models = layout.versions and all(layout_of(folder / str(number)).versions for number in layout.versions)
    is_model = (layout.governing and layout.governing.parent == folder) or (layout.versions and not holds_models)
    models = {(folder.name if folder.name.strip(".") else folder.resolve().name): folder} if is_model else {}
    if not (models := models or find_models([folder])):
        raise SetupError(f"{folder} has no model; give a model's folder, or a repository of them")
    return models


async def _parcel(name: str, folder: Path) -> pushing.ModelToPush:
    """Mistakes that need no worker to be found are found before anything is sent."""
    if name.startswith(".") or not is_plain_name(name):
        raise SetupError(f"{quoted(name)} cannot be a model's name; rename its folder")
    read_model(name, folder)
    listing = await asyncio.to_thread(describe, folder)
    await checksums.verify(folder, str(folder), None)
    return pushing.ModelToPush(folder, listing)


async def _list(flags: argparse.Namespace) -> None:
    async with _fleet(flags) as (registry, _, stored):
        rows = [
            {
                "name": name,
                "digest": entry.manifest,
                "bytes": entry.size,
                "pushed_at": entry.pushed_at,
                "versions": ready_versions(registry.catalog.models.get(name, ModelRecord())),
                "workers": pushing.count_serving(registry, name),
            }
            for name, entry in sorted(read_index(stored or registry.catalog.orders.get(INDEX, "")).models.items())
        ]
    if flags.json:
        print(json.dumps(rows, indent=2))
    else:
        short = [row | {"digest": str(row["digest"])[:12]} for row in rows]
        print("\n".join(table_of(short)) if rows else "no model has been pushed")


async def _remove(flags: argparse.Namespace) -> None:
    async with _fleet(flags) as (registry, content, _), _recording(registry, "model.remove", flags.names):
        await pushing.remove(registry, content, flags.names)
    print(f"removed {printable(', '.join(flags.names))}")


def _shown(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))

"""Turns the config and files of a load order into what the loader takes."""

import asyncio
import json
import tempfile
from pathlib import Path

from inferbus.config.as_json import config_from_json
from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelOrder
from inferbus.system.errors import LoadError
from inferbus_workers.loading.loader import Override


async def override_of(registry: Registry, name: str, order: ModelOrder) -> Override | None:
    if not order.config:
        return None
    try:
        fields = json.loads(order.config)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"the config override is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise LoadError("the config override must be a JSON object")
    config = config_from_json(fields)
    if not order.has_files:
        return Override(config)
    scratch, files = tempfile.TemporaryDirectory(prefix="inferbus-"), await orders.read_files(registry, order)
    await asyncio.to_thread(_write_files, Path(scratch.name, name), files)
    return Override(config, scratch)


def _write_files(folder: Path, files: dict[str, memoryview]) -> None:
    for relative, data in files.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_bytes(data)

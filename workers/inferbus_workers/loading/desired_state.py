"""Which models a worker should have loaded, and with what config: by its flags, the pushes and the load orders."""

import asyncio
import json
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from inferbus.config.as_json import config_from_json
from inferbus.protocol.protos import Message
from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelOrder
from inferbus.system.errors import LoadError
from inferbus_workers.sources.catalog import Sources

ControlMode = Literal["none", "poll", "explicit"]


@dataclass(frozen=True)
class Override:
    """What a load request brings in place of the repository's config, and perhaps of its files."""

    config: Message
    scratch: "tempfile.TemporaryDirectory[str] | None" = None


class DesiredState:
    def __init__(self, mode: ControlMode, sources: Sources, registry: Registry) -> None:
        self.mode = mode
        self.takes_orders = False
        self._sources, self._fleet, self._registry = sources, sources.fleet, registry
        self._asked: Collection[str] | None = None
        self._first: set[str] = set()  # what the flags ask for, of the models in the repositories at the start

    def ask_for(self, names: Collection[str] | None) -> None:
        """Those of --load-model, or all, once the repositories have been read."""
        self._asked, self._first = names, set(self._sources.own if names is None else names)

    def begin_taking_orders(self) -> bool:
        """If its mode calls for that. A worker without a repository takes the mode of those that have one."""
        fleet = self._fleet
        self.takes_orders = self.mode == "explicit" or bool(fleet and fleet.is_bare and fleet.shared.takes_orders)
        return self.takes_orders

    def stop_taking_orders(self) -> None:
        self.takes_orders = False

    def standing_order(self, name: str) -> ModelOrder | None:
        """The fleet's last order for a model, which may be older than this worker."""
        text = self._registry.catalog.orders.get(orders.MODEL_PREFIX + name) if self.takes_orders else None
        return ModelOrder.model_validate_json(text) if text else None

    async def standing_override(self, name: str) -> Override | None:
        order = self.standing_order(name)
        return await override_of(self._registry, name, order) if order and order.load else None

    def revision_of(self, name: str) -> object:
        """Changes whenever a model's pushes or orders do."""
        order, pushed = self.standing_order(name), self._fleet and self._fleet.pushed.artifacts.get(name)
        is_on_trial = self._fleet is not None and name in self._fleet.pushed.trial.models
        return (order, pushed, is_on_trial) if order or pushed else None

    def wants(self, name: str) -> bool:
        order, has_files = self.standing_order(name), name in self._sources.artifacts
        if order is not None:
            return order.load and (has_files or order.has_files)
        if self._fleet is not None and name in self._fleet.pushed.artifacts:
            return True
        if self._fleet is not None and (shared := self._fleet.shared.artifacts.get(name)):
            return shared.share.load if self.mode != "explicit" else self._asked is None or name in self._asked
        return has_files and self._loads_unasked(name)

    async def share(self, names: Collection[str], asked: bool = True) -> None:
        """Have the workers without a repository want these models as this one's repositories have them now."""
        if self._fleet is not None and names:
            own = self._sources.own
            artifacts = {name: (own[name], self._loads_unasked(name)) if name in own else None for name in names}
            await self._fleet.sharer.share(artifacts, asked)

    def _loads_unasked(self, name: str) -> bool:
        return self.mode == "poll" or name in self._first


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

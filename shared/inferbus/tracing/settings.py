"""Trace settings: a model's lie over the server's, which lie over the flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:  # every command reads `TraceOptions`, and few need the registry
    from inferbus.registry.base import Registry

PREFIX = "trace:"  # of an order's key. A model's name follows, or nothing for the server
COUNT_REVISION = "count_revision"  # stored beside trace_count, so that setting the same count again begins again


@dataclass(frozen=True)
class TraceOptions:
    levels: tuple[str, ...] = ("OFF",)
    rate: int = 1000
    count: int = -1
    log_frequency: int = 0
    file: str = ""
    exports: bool = False  # to OpenTelemetry, in place of the file
    url: str = ""
    resource: Mapping[str, str] = field(default_factory=dict)
    batching: Mapping[str, int] = field(default_factory=dict)  # arguments of the SDK's BatchSpanProcessor

    @property
    def writes_files(self) -> bool:
        return bool(self.file) and not self.exports


@dataclass(frozen=True)
class Setting:
    levels: tuple[str, ...]
    rate: int
    count: int
    log_frequency: int
    count_revision: str = ""

    @property
    def is_on(self) -> bool:
        return any(level != "OFF" for level in self.levels)

    def under(self, stored: Mapping[str, Any]) -> "Setting":
        return Setting(
            tuple(stored.get("trace_level", self.levels)),
            int(stored.get("trace_rate", self.rate)),
            int(stored.get("trace_count", self.count)),
            int(stored.get("log_frequency", self.log_frequency)),
            stored.get(COUNT_REVISION, self.count_revision),
        )


class TraceSettings:
    def __init__(self, registry: "Registry", options: TraceOptions) -> None:
        self.options = options
        self.any_on = self.any_tensors = False
        self.by_owner: dict[str, Setting] = {}
        self._registry = registry
        self._update()
        registry.on_change.append(self._update)

    def owner(self, model: str) -> str:
        return model if model in self.by_owner else ""

    def of(self, model: str) -> Setting:
        return self.by_owner[self.owner(model)]

    def _update(self) -> None:
        options, orders = self.options, self._registry.catalog.orders
        stored = {key[len(PREFIX) :]: msgspec.json.decode(orders[key]) for key in orders if key.startswith(PREFIX)}
        server = Setting(options.levels, options.rate, options.count, options.log_frequency).under(stored.get("", {}))
        self.by_owner = {"": server} | {model: server.under(changes) for model, changes in stored.items()}
        self.any_on = any(setting.is_on for setting in self.by_owner.values())
        self.any_tensors = any("TENSORS" in setting.levels for setting in self.by_owner.values())

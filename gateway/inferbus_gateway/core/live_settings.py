"""The log and trace settings that clients may read and change. Changes go through the registry, to the whole fleet."""

import secrets
from typing import Literal, TypedDict

import msgspec

from inferbus.registry.base import Registry
from inferbus.registry.orders import LOG
from inferbus.system import logs
from inferbus.system.errors import invalid, quoted
from inferbus.tracing.settings import COUNT_REVISION, PREFIX
from inferbus_gateway.core.descriptions import Json
from inferbus_gateway.core.tracing.tracer import Tracer

_TRACE_LEVELS = ("OFF", "TIMESTAMPS", "TENSORS")
_LEAST = {"trace_rate": 0, "trace_count": -1, "log_frequency": 0}


class TraceSetting(TypedDict):
    """As in Triton, numbers are text."""

    trace_level: list[str]
    trace_rate: str
    trace_count: str
    log_frequency: str
    trace_file: str
    trace_mode: Literal["triton", "opentelemetry"]


class LiveSettings:
    def __init__(self, registry: Registry, tracer: Tracer) -> None:
        self._registry = registry
        self.tracer = tracer

    async def log(self, changes: Json) -> logs.LogSettings:
        _refuse_file("log_file", changes, "--log-file")
        changes = {key: value for key, value in changes.items() if value is not None}
        try:
            wanted = msgspec.convert(msgspec.to_builtins(logs.current) | changes, logs.LogSettings)
        except msgspec.ValidationError as error:
            raise invalid(f"these are not log settings: {error}") from None
        await self._store(LOG, changes)
        return wanted

    async def trace(self, model: str, changes: Json) -> TraceSetting:
        """A setting of None is cleared: a model's falls back to the server's, and the server's to its flags."""
        _refuse_file("trace_file", changes, "--trace-config")
        checked = {key: None if value is None else checked_trace_setting(key, value) for key, value in changes.items()}
        if "trace_count" in checked:
            checked[COUNT_REVISION] = checked["trace_count"] and secrets.token_hex(8)
        await self._store(PREFIX + model, checked)
        if "trace_level" in checked:
            self.tracer.warn_if_futile()
        setting, options = self.tracer.settings.of(model), self.tracer.settings.options
        return {
            "trace_level": list(setting.levels),
            "trace_rate": str(setting.rate),
            "trace_count": str(self.tracer.sampler.remaining(setting)),
            "log_frequency": str(setting.log_frequency),
            "trace_file": options.file,
            "trace_mode": "opentelemetry" if options.exports else "triton",
        }

    def _stored(self, key: str) -> Json:
        return msgspec.json.decode(self._registry.catalog.orders.get(key, "{}"), type=Json)

    async def _store(self, key: str, changes: Json) -> None:
        if changes:
            kept = {name: value for name, value in (self._stored(key) | changes).items() if value is not None}
            await self._registry.put_order(key, msgspec.json.encode(kept).decode() if kept else None)


def checked_trace_setting(key: str, value: object) -> str | list[str]:
    values = [str(each) for each in (value if isinstance(value, list) else [value])]
    if key == "trace_level":
        if not values or set(values) - set(_TRACE_LEVELS) or ("OFF" in values and len(set(values)) > 1):
            raise invalid(f"trace_level is {quoted(value)}; expected OFF alone, or any of TIMESTAMPS and TENSORS")
        return sorted(set(values), key=_TRACE_LEVELS.index)
    if key not in _LEAST:
        raise invalid(
            f"{quoted(key)} is not a trace setting that can change; expected trace_level, {', '.join(_LEAST)}"
        )
    text = values[0] if len(values) == 1 else ""
    if not (text.isascii() and text.removeprefix("-").isdigit() and len(text) < 11 and int(text) >= _LEAST[key]):
        raise invalid(f"{key} is {quoted(value)}; expected a whole number, {_LEAST[key]} or more")
    return str(int(text))


def _refuse_file(key: str, changes: Json, flag: str) -> None:
    if changes.pop(key, None) is not None:
        raise invalid(f"a client cannot choose {key}; start the server with {flag}")

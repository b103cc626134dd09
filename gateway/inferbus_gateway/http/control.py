"""The HTTP routes that describe or change the server. A `Route` says how what they return is sent.

They read before they wait, because a request's body lasts only until its handler returns.
"""

import base64
from collections.abc import Awaitable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from inferbus.protocol.tensors import Buffer
from inferbus.system.errors import invalid, quoted
from inferbus.system.logs import LogSettings
from inferbus_gateway.core.actions import Overrides, checked_overrides
from inferbus_gateway.core.context import body_too_large
from inferbus_gateway.core.descriptions import IndexEntry, Json, ModelMetadata, ServerMetadata
from inferbus_gateway.core.live_settings import TraceSetting
from inferbus_gateway.core.regions import Region
from inferbus_gateway.core.service import Service
from inferbus_gateway.core.statistics import Statistics
from inferbus_gateway.http.exchange import Exchange
from inferbus_gateway.http.json_tensors import parse_object

T = TypeVar("T")

_Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class IndexRequest(Struct):
    ready: bool = False


class LoadRequest(Struct):
    parameters: dict[str, str] = field(default_factory=dict)


class UnloadRequest(Struct):
    parameters: dict[str, bool] = field(default_factory=dict)


class SystemRegion(Struct):
    key: str
    byte_size: _Size
    offset: _Size = 0


class CudaHandle(Struct):
    b64: bytes  # msgspec decodes it


class CudaRegion(Struct):
    raw_handle: CudaHandle
    device_id: _Size
    byte_size: _Size


class ControlRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._actions = service.actions
        self._descriptions = service.descriptions

    def is_live(self, _: Exchange) -> bool:
        return True

    def is_ready(self, _: Exchange) -> bool:
        return self._service.is_ready()

    def is_model_ready(self, _: Exchange, model: str, version: str) -> bool:
        return self._service.is_model_ready(model, version)

    def server_metadata(self, _: Exchange) -> ServerMetadata:
        return self._descriptions.server_metadata()

    def model_metadata(self, _: Exchange, model: str, version: str) -> ModelMetadata:
        return self._descriptions.model_metadata(model, version)

    def model_config(self, _: Exchange, model: str, version: str) -> Json:
        return self._descriptions.model_config(model, version)

    def index(self, exchange: Exchange) -> list[IndexEntry]:
        return self._descriptions.repository_index(read_body(exchange, IndexRequest).ready, exchange.identity)

    def load(self, exchange: Exchange, model: str) -> Awaitable[None]:
        parsing = exchange.parsed_body(_read_overrides)

        async def load() -> None:
            await self._actions.load(model, *await parsing, exchange)

        return load()

    def unload(self, exchange: Exchange, model: str) -> Awaitable[None]:
        with_dependents = read_body(exchange, UnloadRequest).parameters.get("unload_dependents", False)
        return self._actions.unload(model, with_dependents, exchange)

    def statistics(self, exchange: Exchange, model: str = "", version: str = "") -> Awaitable[Statistics]:
        return self._descriptions.model_statistics(model, version, exchange.identity)

    def log_settings(self, exchange: Exchange) -> Awaitable[LogSettings]:
        return self._actions.log_settings(read_body(exchange, dict[str, Any]), exchange)

    def trace_settings(self, exchange: Exchange, model: str, _version: str) -> Awaitable[TraceSetting]:
        return self._actions.trace_settings(model, read_body(exchange, dict[str, Any]), exchange)

    def region_status(self, kind: str, exchange: Exchange, name: str) -> list[Region]:
        return self._actions.regions_for(exchange).status(name, kind)

    def register_region(self, exchange: Exchange, name: str) -> Awaitable[None]:
        asked = read_body(exchange, SystemRegion)
        return self._actions.register_region(name, asked.key, asked.offset, asked.byte_size, exchange)

    def register_cuda_region(self, exchange: Exchange, name: str) -> Awaitable[None]:
        cuda = read_body(exchange, CudaRegion)
        return self._actions.register_cuda_region(name, cuda.raw_handle.b64, cuda.device_id, cuda.byte_size, exchange)

    def unregister_region(self, kind: str, exchange: Exchange, name: str) -> Awaitable[None]:
        return self._actions.unregister_region(name, kind, exchange)


def read_body(exchange: Exchange, kind: type[T]) -> T:
    body = exchange.small_body() if exchange.head.method == b"POST" else b""
    if body is None:
        raise body_too_large()
    return parse_body(kind, body)


def parse_body(kind: type[T], body: Buffer) -> T:
    try:
        return msgspec.convert(parse_object(body) if len(body) else {}, kind)
    except msgspec.ValidationError as error:
        raise invalid(f"the body does not fit this address: {error}") from None


def _read_overrides(body: Buffer) -> Overrides:
    parameters = parse_body(LoadRequest, body).parameters
    config = parameters.pop("config", "")
    return checked_overrides(config, {key: _decoded(key, text) for key, text in parameters.items()})


def _decoded(key: str, text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise invalid(f"parameter {quoted(key)} is not base64; expected config, or a file's encoded bytes") from None

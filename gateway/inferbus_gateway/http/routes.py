"""The HTTP routes."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from http import HTTPStatus
from urllib.parse import unquote

from inferbus.errors import Code, InferError, invalid, quoted
from inferbus_gateway.context import Context
from inferbus_gateway.http.connection import JSON_TYPE, Exchange
from inferbus_gateway.http.control import Control
from inferbus_gateway.http.generate import Events, OneAnswer
from inferbus_gateway.http.inference import Inference
from inferbus_gateway.http.json_tensors import encode_json
from inferbus_gateway.metrics import page
from inferbus_gateway.service import Service

_Handler = Callable[..., None]  # given the exchange, then each group of its pattern

_MODEL = r"/v2/models/([^/]+)(?:/versions/([^/]+))?"
_REGIONS = r"/v2/(system|cuda)sharedmemory"
_GET, _POST = b"GET", b"POST"


class HttpRoutes:
    def __init__(self, service: Service, context: Context) -> None:
        inference, control = Inference(service, context), Control(service)
        self._routes: dict[str, dict[bytes, _Handler]] = {
            f"{_MODEL}/infer": {_POST: inference.infer},
            f"{_MODEL}/generate": {_POST: partial(inference.generate, OneAnswer)},
            f"{_MODEL}/generate_stream": {_POST: partial(inference.generate, Events)},
            "/v2/health/live": {_GET: _yes_or_no(lambda: True)},
            "/v2/health/ready": {_GET: _yes_or_no(service.is_ready)},
            "/v2/?": {_GET: _description(service.server_metadata)},
            "/v2/models/stats()()": {_GET: _description(service.model_statistics)},
            _MODEL: {_GET: _description(service.model_metadata)},
            f"{_MODEL}/ready": {_GET: _yes_or_no(service.is_model_ready)},
            f"{_MODEL}/config": {_GET: _description(service.model_config)},
            f"{_MODEL}/stats": {_GET: _description(service.model_statistics)},
            f"(?:{_MODEL}|/v2)/trace/setting": dict.fromkeys((_GET, _POST), _as_json(control.trace_settings)),
            "/v2/logging": dict.fromkeys((_GET, _POST), _as_json(control.log_settings)),
            "/v2/repository/index": {_POST: _as_json(control.index)},
            "/v2/repository/models/([^/]+)/load": {_POST: _as_json(control.load)},
            "/v2/repository/models/([^/]+)/unload": {_POST: _as_json(control.unload)},
            f"{_REGIONS}(?:/region/([^/]+))?/status": {_GET: _as_json(control.region_status)},
            f"{_REGIONS}/region/([^/]+)/register": {_POST: _as_json(control.register_region)},
            f"{_REGIONS}(?:/region/([^/]+))?/unregister": {_POST: _as_json(control.unregister_region)},
        }
        self._find = lru_cache(1024)(self._match)

    def handle(self, exchange: Exchange) -> None:
        handlers, arguments = self._find(exchange.head.target)
        method = exchange.head.method
        if method in handlers or _allowed(exchange, handlers):
            (handlers.get(method) or handlers[_GET])(exchange, *arguments)

    def _match(self, target: bytes) -> tuple[Mapping[bytes, _Handler], list[str]]:
        path = _path_of(target)
        for pattern, handlers in self._routes.items():
            if match := re.fullmatch(pattern, path):
                return handlers, [unquote(argument) for argument in match.groups("")]
        raise InferError(Code.NOT_FOUND, f"there is nothing at {quoted(path)}; inference is at /v2/models/NAME/infer")


class MetricsRoute:
    def __init__(self, source: page.Metrics) -> None:
        self._source = source

    def handle(self, exchange: Exchange) -> None:
        if _path_of(exchange.head.target).rstrip("/") != "/metrics":
            raise InferError(Code.NOT_FOUND, "this port serves only /metrics")
        if _allowed(exchange, [_GET]):
            exchange.respond_later(f"Content-Type: {page.CONTENT_TYPE}\r\n".encode(), self._page())

    async def _page(self) -> list[bytes]:
        return [await self._source.render()]


def _path_of(target: bytes) -> str:
    text = target.decode(errors="replace")
    return text.partition("?")[0] if text.startswith("/") else re.sub(r"^\w+://[^/]*|\?.*", "", text)


def _allowed(exchange: Exchange, methods: Collection[bytes]) -> bool:
    if exchange.head.method.replace(b"HEAD", _GET) in methods:
        return True
    allowed = b", ".join(methods)
    error = invalid(f"the method is {exchange.head.method.decode()}; this address expects {allowed.decode()}")
    exchange.fail(error, HTTPStatus.METHOD_NOT_ALLOWED, b"Allow: %s\r\n" % allowed)
    return False


def _yes_or_no(ask: Callable[..., bool]) -> _Handler:
    return lambda exchange, *arguments: exchange.respond(HTTPStatus.OK if ask(*arguments) else HTTPStatus.BAD_REQUEST)


def _description(describe: Callable[..., object]) -> _Handler:
    return _as_json(lambda _, *arguments: describe(*arguments))


def _as_json(act: Callable[..., object]) -> _Handler:
    async def render(result: object) -> list[bytes]:
        result = await result if inspect.isawaitable(result) else result
        return [b"" if result is None else encode_json(result)]

    return lambda exchange, *arguments: exchange.respond_later(JSON_TYPE, render(act(exchange, *arguments)))

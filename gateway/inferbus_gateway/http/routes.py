"""The HTTP routes."""

import re
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.messages import Reply, Request
from inferbus.tasks import spawn
from inferbus_gateway import metrics
from inferbus_gateway.compression import inflate
from inferbus_gateway.context import Context
from inferbus_gateway.http.codec import Body, Wishes, decode_request, encode_response, view_of
from inferbus_gateway.http.connection import JSON_LENGTH, JSON_TYPE, Exchange
from inferbus_gateway.http.json_tensors import encode_json, parse_leniently
from inferbus_gateway.service import Service, parse_version

_MODEL = r"/v2/models/([^/]+)(?:/versions/([^/]+))?"
# Parts of Triton's protocol that this release lacks. A caller is told so, not that it has the wrong address.
_ABSENT = re.compile(
    rf"/v2/(logging|trace/setting|(system|cuda)sharedmemory/.*|repository/models/.*/(un)?load)"
    rf"|{_MODEL}/(generate|generate_stream|trace/setting)"
)


class _Route(NamedTuple):
    method: bytes
    pattern: str
    handler: Callable[..., None]


class HttpRoutes:
    def __init__(self, service: Service, context: Context) -> None:
        self._service = service
        self._context = context
        self._routes = [
            _Route(b"POST", f"{_MODEL}/infer", self._infer),
            _Route(b"GET", "/v2/health/live", _yes_or_no(lambda: True)),
            _Route(b"GET", "/v2/health/ready", _yes_or_no(service.is_ready)),
            _Route(b"GET", "/v2/?", _as_json(service.server_metadata)),
            _Route(b"GET", "/v2/models/stats()()", self._statistics),
            _Route(b"GET", _MODEL, _as_json(service.model_metadata)),
            _Route(b"GET", f"{_MODEL}/ready", _yes_or_no(service.is_model_ready)),
            _Route(b"GET", f"{_MODEL}/config", _as_json(service.model_config)),
            _Route(b"GET", f"{_MODEL}/stats", self._statistics),
            _Route(b"POST", "/v2/repository/index", self._index),
        ]
        self._find = lru_cache(1024)(self._match)

    def handle(self, exchange: Exchange) -> None:
        route, arguments = self._find(exchange.head.target)
        if exchange.head.method == route.method or _allowed(exchange, route.method):
            route.handler(exchange, *arguments)

    def _match(self, target: bytes) -> tuple[_Route, list[str]]:
        path = _path_of(target)
        for route in self._routes:
            if match := re.fullmatch(route.pattern, path):
                return route, [unquote(argument) for argument in match.groups("")]
        if _ABSENT.fullmatch(path):
            raise InferError(Code.UNIMPLEMENTED, f"{quoted(path)} is not supported in this release")
        raise InferError(Code.NOT_FOUND, f"there is nothing at {quoted(path)}; inference is at /v2/models/NAME/infer")

    def _infer(self, exchange: Exchange, model: str, version: str) -> None:
        service, headers = self._service, exchange.head.headers
        request = Request(model, [], parse_version(version) if version else None, timeout_s=self._context.timeout_s)
        body = self._inflated(exchange) if b"content-encoding" in headers else exchange.body
        wishes = decode_request(request, body, headers.get(JSON_LENGTH), service.config_for)
        answer = partial(_answer_inference, exchange, model, request.id, wishes)
        exchange.on_abandon = service.infer(request, wishes.classes, answer).cancel

    def _statistics(self, exchange: Exchange, model: str, version: str) -> None:
        async def render() -> bytes:
            return encode_json(await self._service.model_statistics(model, version))

        spawn(_answer_later(exchange, JSON_TYPE, render()))

    def _index(self, exchange: Exchange) -> None:
        body = self._inflated(exchange)
        options = parse_leniently(view_of(body)) if len(body) else {}
        if not isinstance(options, dict) or not isinstance(options.get("ready", False), bool):
            raise invalid(f'the body is {quoted(options)}; expected nothing, or {{"ready": true}}')
        _as_json(self._service.repository_index)(exchange, options.get("ready", False))

    def _inflated(self, exchange: Exchange) -> Body:
        encoding = exchange.head.headers.get(b"content-encoding")
        if encoding is None or encoding.lower() == b"identity":
            return exchange.body
        return inflate(view_of(exchange.body), encoding.decode("latin-1").lower(), self._context.max_request_bytes)


class MetricsRoute:
    def __init__(self, source: metrics.Metrics) -> None:
        self._source = source

    def handle(self, exchange: Exchange) -> None:
        if _path_of(exchange.head.target).rstrip("/") != "/metrics":
            raise InferError(Code.NOT_FOUND, "this port serves only /metrics")
        if _allowed(exchange, b"GET"):
            spawn(_answer_later(exchange, f"Content-Type: {metrics.CONTENT_TYPE}\r\n".encode(), self._source.render()))


def _path_of(target: bytes) -> str:
    text = target.decode(errors="replace")
    return text.partition("?")[0] if text.startswith("/") else re.sub(r"^\w+://[^/]*|\?.*", "", text)


def _allowed(exchange: Exchange, method: bytes) -> bool:
    if exchange.head.method == method or (exchange.head.method, method) == (b"HEAD", b"GET"):
        return True
    error = invalid(f"the method is {exchange.head.method.decode()}; this address expects {method.decode()}")
    exchange.fail(error, HTTPStatus.METHOD_NOT_ALLOWED, b"Allow: %s\r\n" % method)
    return False


def _yes_or_no(ask: Callable[..., bool]) -> Callable[..., None]:
    return lambda exchange, *arguments: exchange.respond(HTTPStatus.OK if ask(*arguments) else HTTPStatus.BAD_REQUEST)


def _as_json(describe: Callable[..., object]) -> Callable[..., None]:
    return lambda exchange, *arguments: exchange.respond(HTTPStatus.OK, JSON_TYPE, [encode_json(describe(*arguments))])


def _answer_inference(exchange: Exchange, model: str, request_id: str, wishes: Wishes, reply: Reply) -> None:
    if reply.error is not None:
        exchange.fail(reply.error)
        return
    try:
        exchange.respond(200, *encode_response(model, request_id, wishes, reply))
    except Exception as error:
        exchange.fail(error)


async def _answer_later(exchange: Exchange, headers: bytes, body: Awaitable[bytes]) -> None:
    try:
        exchange.respond(HTTPStatus.OK, headers, [await body])
    except Exception as error:
        exchange.fail(error)

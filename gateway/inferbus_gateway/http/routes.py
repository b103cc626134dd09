"""The HTTP routes."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

from inferbus.protocol.tensors import Buffer
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus_gateway.access import identity as may
from inferbus_gateway.access.identity import ANYONE, Permission
from inferbus_gateway.activity.monitor import ActivityMonitor
from inferbus_gateway.core.context import Context
from inferbus_gateway.core.service import Service
from inferbus_gateway.http import console as console
from inferbus_gateway.http.control import Control
from inferbus_gateway.http.exchange import JSON_TYPE, Exchange
from inferbus_gateway.http.fleet import RESET_BASELINE, ROLL_OUT, Fleet
from inferbus_gateway.http.generate import EventWriter, JsonWriter
from inferbus_gateway.http.inference import Inference
from inferbus_gateway.http.jobs import CANCEL_JOB, Jobs
from inferbus_gateway.http.json_tensors import encode_json
from inferbus_gateway.metrics import page

_Handler = Callable[..., None]  # given the exchange, then each group of its pattern

# A caller must be allowed the model that a group called `model` names.
_MODEL = r"/v2/models/(?P<model>[^/]+)(?:/versions/([^/]+))?"
_REPOSITORY = r"/v2/repository/models/(?P<model>[^/]+)"
_REGIONS = r"/v2/(system|cuda)sharedmemory"
_GET, _POST = b"GET", b"POST"
_STATIC = Permission("metadata", None)  # the same on every server


class Route(NamedTuple):
    permission: Permission
    handler: _Handler


class HttpRoutes:
    def __init__(self, service: Service, context: Context) -> None:
        inference, control = Inference(service, context), Control(service)
        jobs, fleet = Jobs(service, context.jobs), Fleet(service)
        self.monitor = monitor = ActivityMonitor(service)
        self._admit, self._auditor = context.http_guard.admit, service.auditor
        trace, logging = (
            Route(may.TRACE, _as_json(control.trace_settings)),
            Route(may.LOGGING, _as_json(control.log_settings)),
        )
        self.routes: dict[str, dict[bytes, Route]] = {
            f"{_MODEL}/infer": {_POST: Route(may.INFER, inference.infer)},
            f"{_MODEL}/generate": {_POST: Route(may.INFER, partial(inference.generate, JsonWriter))},
            f"{_MODEL}/generate_stream": {_POST: Route(may.INFER, partial(inference.generate, EventWriter))},
            f"{_MODEL}/jobs": {_POST: Route(may.INFER, _as_json(jobs.submit))},
            "/v2/jobs": {_GET: Route(may.INFER, _as_json(jobs.listing))},
            "/v2/jobs/([^/]+)": {_GET: Route(may.INFER, _as_json(jobs.status))},
            "/v2/jobs/([^/]+)/rows": {_POST: Route(may.INFER, _as_json(jobs.add))},
            "/v2/jobs/([^/]+)/results": {_GET: Route(may.INFER, _as_json(jobs.results))},
            "/v2/jobs/([^/]+)/cancel": {_POST: Route(CANCEL_JOB, _as_json(jobs.cancel))},
            "/v2/health/live": {_GET: Route(may.PROBE, _yes_or_no(lambda: True))},
            "/v2/health/ready": {_GET: Route(may.PROBE, _yes_or_no(service.is_ready))},
            "/v2/?": {_GET: Route(may.METADATA, _description(service.descriptions.server_metadata))},
            "/v2/models/stats()()": {_GET: Route(may.STATISTICS, _as_json(control.statistics))},
            _MODEL: {_GET: Route(may.METADATA, _description(service.descriptions.model_metadata))},
            f"{_MODEL}/ready": {_GET: Route(may.MODEL_READY, _yes_or_no(service.is_model_ready))},
            f"{_MODEL}/config": {_GET: Route(may.CONFIG, _description(service.descriptions.model_config))},
            f"{_MODEL}/stats": {_GET: Route(may.STATISTICS, _as_json(control.statistics))},
            f"(?:{_MODEL}|/v2)/trace/setting": {_GET: trace, _POST: trace},
            "/v2/logging": {_GET: logging, _POST: logging},
            "/v2/repository/index": {_POST: Route(may.INDEX, _as_json(control.index))},
            "/v2/fleet": {_GET: Route(may.INDEX, _as_json(fleet.status))},
            "/v2/activity": {_GET: Route(may.STATISTICS, _as_json(lambda asker: monitor.report(asker.identity)))},
            "/v2/drift": {_GET: Route(may.STATISTICS, _as_json(fleet.drift))},
            f"{_REPOSITORY}/baseline": {_POST: Route(RESET_BASELINE, _as_json(fleet.reset_baseline))},
            "/v2/rollouts": {_GET: Route(may.INDEX, _as_json(fleet.rollouts))},
            f"{_REPOSITORY}/rollout": {_POST: Route(ROLL_OUT, _as_json(fleet.roll_out))},
            f"{_REPOSITORY}/load": {_POST: Route(may.LOAD, _as_json(control.load))},
            f"{_REPOSITORY}/unload": {_POST: Route(may.UNLOAD, _as_json(control.unload))},
            f"{_REGIONS}(?:/region/([^/]+))?/status": {_GET: Route(may.LIST_REGIONS, _as_json(control.region_status))},
            f"{_REGIONS}/region/([^/]+)/register": {_POST: Route(may.REGISTER, _as_json(control.register_region))},
            f"{_REGIONS}(?:/region/([^/]+))?/unregister": {
                _POST: Route(may.UNREGISTER, _as_json(control.unregister_region))
            },
            r"/openapi\.json": {_GET: Route(_STATIC, _description(_openapi))},
            "/ui": {_GET: Route(_STATIC, console.send_page)},
            "/ui/": {_GET: Route(_STATIC, console.send_to_page)},
            "/ui/([^/]+)": {_GET: Route(_STATIC, console.send_file)},
        }
        self._find = lru_cache(1024)(self._match)

    def handle(self, exchange: Exchange) -> None:
        routes, arguments, model = self._find(exchange.head.target)
        method = exchange.head.method
        if method in routes or _allowed(exchange, routes):
            permission, handler = routes.get(method) or routes[_GET]
            self._check(exchange, permission, model)
            handler(exchange, *arguments)

    def screen(self, exchange: Exchange) -> None:
        routes, _, model = self._find(exchange.head.target)
        route = routes.get(exchange.head.method) or next(iter(routes.values()))
        self._check(exchange, route.permission, model)
        if route.permission.role is None:
            _refuse_body()

    def _check(self, exchange: Exchange, permission: Permission, model: str) -> None:
        try:
            self._admit(exchange, exchange.head.headers, permission)
            if model and exchange.identity is not ANYONE:
                exchange.identity.require_model(model)
        except InferError as error:
            self._auditor.note_refusal(exchange, permission, model, error)
            raise

    def _match(self, target: bytes) -> tuple[Mapping[bytes, Route], list[str], str]:
        path = _path_of(target)
        for pattern, routes in self.routes.items():
            if match := re.fullmatch(pattern, path):
                model = unquote(match.groupdict("").get("model", ""))
                return routes, [unquote(argument) for argument in match.groups("")], model
        raise InferError(Code.NOT_FOUND, f"there is nothing at {quoted(path)}; inference is at /v2/models/NAME/infer")


class MetricsRoute:
    def __init__(self, source: page.Metrics, context: Context) -> None:
        self._guard = context.metrics_guard
        self._source = source

    def handle(self, exchange: Exchange) -> None:
        if _path_of(exchange.head.target).rstrip("/") != "/metrics":
            raise InferError(Code.NOT_FOUND, "this port serves only /metrics")
        if _allowed(exchange, [_GET]):
            self._guard.admit(exchange, exchange.head.headers, may.METRICS)
            exchange.respond_later(f"Content-Type: {page.CONTENT_TYPE}\r\n".encode(), self._page())

    def screen(self, _: Exchange) -> None:
        _refuse_body()

    async def _page(self) -> list[bytes]:
        return [await self._source.render()]


def _openapi() -> object:
    from inferbus_gateway.http.openapi.document import document  # most servers are never asked

    return document()


def _refuse_body() -> None:
    raise invalid("this address takes no body")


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
    async def render(result: object) -> list[Buffer]:
        result = await result if inspect.isawaitable(result) else result
        return [b"" if result is None else result if isinstance(result, Buffer) else encode_json(result)]

    return lambda exchange, *arguments: exchange.respond_later(JSON_TYPE, render(act(exchange, *arguments)))

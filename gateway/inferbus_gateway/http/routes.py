"""The table of HTTP routes, and the router. A new route is a line in the table and an annotated handler."""

import inspect
import itertools
import re
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from http import HTTPStatus
from urllib.parse import unquote

from inferbus.protocol.tensors import Buffer
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus.system.logs import LogSettings
from inferbus_gateway.access import identity as may
from inferbus_gateway.access.identity import ANYONE, Permission
from inferbus_gateway.activity.monitor import ActivityMonitor
from inferbus_gateway.core.context import Context
from inferbus_gateway.core.descriptions import Json
from inferbus_gateway.core.registrations import CUDA, SYSTEM
from inferbus_gateway.core.service import Service
from inferbus_gateway.fleet.rollouts import Command
from inferbus_gateway.http import console
from inferbus_gateway.http.codec import InferRequest
from inferbus_gateway.http.control import (
    ControlRoutes,
    CudaRegion,
    IndexRequest,
    LoadRequest,
    SystemRegion,
    UnloadRequest,
)
from inferbus_gateway.http.exchange import JSON_TYPE, Exchange, Route
from inferbus_gateway.http.fleet import RESET_BASELINE, ROLL_OUT, FleetRoutes
from inferbus_gateway.http.inference import InferenceRoutes
from inferbus_gateway.http.jobs import CANCEL_JOB, JobRoutes, MoreRows, NewJob
from inferbus_gateway.http.json_tensors import encode_json
from inferbus_gateway.metrics import page

_Handler = Callable[..., object]
_Methods = dict[bytes, tuple[Permission, _Handler]]

_MODEL = "/v2/models/{model}[/versions/{version}]"
_REPOSITORY = "/v2/repository/models/{model}"
_JOB = "/v2/jobs/{job}"
_TRACE = "/v2[/models/{model}[/versions/{version}]]/trace/setting"
_GET = b"GET"
_STATIC = Permission("metadata", None)  # the same on every server


def _api(
    inference: InferenceRoutes, control: ControlRoutes, fleet: FleetRoutes, jobs: JobRoutes
) -> dict[str, list[Route]]:
    """By their tags in the OpenAPI document."""
    return {
        "Inference": [
            Route("infer", f"POST {_MODEL}/infer", may.INFER, inference.infer, "Run a model", InferRequest),
            Route(
                "generate",
                f"POST {_MODEL}/generate",
                may.INFER,
                inference.generate,
                "Run a model on flat JSON: keys that name inputs are inputs, and the others parameters",
                Json,
            ),
            Route(
                "generateStream",
                f"POST {_MODEL}/generate_stream",
                may.INFER,
                inference.generate_stream,
                "Generate, an event a response",
                Json,
            ),
        ],
        "Health": [
            Route("isLive", "GET /v2/health/live", may.PROBE, control.is_live, "Whether the gateway runs"),
            Route("isReady", "GET /v2/health/ready", may.PROBE, control.is_ready, "Whether the server can answer"),
            Route(
                "isModelReady",
                f"GET {_MODEL}/ready",
                may.MODEL_READY,
                control.is_model_ready,
                "Whether a model can answer",
            ),
        ],
        "Metadata": [
            Route(
                "serverMetadata",
                "GET /v2",
                may.METADATA,
                control.server_metadata,
                "The server's version and extensions",
            ),
            Route(
                "modelMetadata", f"GET {_MODEL}", may.METADATA, control.model_metadata, "A model's inputs and outputs"
            ),
            Route(
                "modelConfig",
                f"GET {_MODEL}/config",
                may.CONFIG,
                control.model_config,
                "A model's config, with Triton's fields",
            ),
        ],
        "Monitoring": [
            Route("statistics", "GET /v2/models/stats", may.STATISTICS, control.statistics, "Every model's counters"),
            Route("modelStatistics", f"GET {_MODEL}/stats", may.STATISTICS, control.statistics, "A model's counters"),
            Route("fleet", "GET /v2/fleet", may.INDEX, fleet.status, "Workers, models, queues and problems"),
            Route("activity", "GET /v2/activity", may.STATISTICS, fleet.activity, "The last minute, with findings"),
            Route("drift", "GET /v2/drift", may.STATISTICS, fleet.drift, "How far watched models have drifted"),
            Route(
                "resetBaseline",
                f"POST {_REPOSITORY}/baseline",
                RESET_BASELINE,
                fleet.reset_baseline,
                "Learn a new baseline",
            ),
        ],
        "Repository": [
            Route("index", "POST /v2/repository/index", may.INDEX, control.index, "List models", IndexRequest),
            Route("load", f"POST {_REPOSITORY}/load", may.LOAD, control.load, "Load or reload a model", LoadRequest),
            Route("unload", f"POST {_REPOSITORY}/unload", may.UNLOAD, control.unload, "Unload a model", UnloadRequest),
            Route("listRollouts", "GET /v2/rollouts", may.INDEX, fleet.rollouts, "List rollouts"),
            Route(
                "rollOut",
                f"POST {_REPOSITORY}/rollout",
                ROLL_OUT,
                fleet.roll_out,
                "Start, change or end a rollout",
                Command,
            ),
        ],
        "Jobs": [
            Route("submitJob", f"POST {_MODEL}/jobs", may.INFER, jobs.submit, "Submit a job", NewJob),
            Route(
                "listJobs",
                "GET /v2/jobs",
                may.INFER,
                jobs.listing,
                "List jobs",
                query={"after": "From the page before"},
            ),
            Route("jobStatus", f"GET {_JOB}", may.INFER, jobs.status, "A job's progress"),
            Route("addRows", f"POST {_JOB}/rows", may.INFER, jobs.add, "Add rows to an open job", MoreRows),
            Route(
                "jobResults",
                f"GET {_JOB}/results",
                may.INFER,
                jobs.results,
                "A page of a job's results, in order",
                query={"start": "The first row to give, from 0"},
            ),
            Route("cancelJob", f"POST {_JOB}/cancel", CANCEL_JOB, jobs.cancel, "Cancel a job"),
        ],
        "Settings": [
            Route("logSettings", "GET /v2/logging", may.LOGGING, control.log_settings, "The log settings"),
            Route(
                "changeLogSettings",
                "POST /v2/logging",
                may.LOGGING,
                control.log_settings,
                "Change log settings",
                LogSettings,
            ),
            Route("traceSettings", f"GET {_TRACE}", may.TRACE, control.trace_settings, "The trace settings"),
            Route(
                "changeTraceSettings",
                f"POST {_TRACE}",
                may.TRACE,
                control.trace_settings,
                "Change trace settings; null clears",
                Json,
            ),
        ],
        "Shared memory": [
            *_region_routes(control, SYSTEM, control.register_region, SystemRegion),
            *_region_routes(control, CUDA, control.register_cuda_region, CudaRegion),
        ],
    }


def _region_routes(control: ControlRoutes, kind: str, register: _Handler, takes: type) -> list[Route]:
    root, one, title = f"/v2/{kind}sharedmemory", "/region/{region}", kind.title()
    status, unregister = partial(control.region_status, kind), partial(control.unregister_region, kind)
    return [
        Route(f"list{title}Regions", f"GET {root}[{one}]/status", may.LIST_REGIONS, status, "List regions"),
        Route(f"register{title}", f"POST {root}{one}/register", may.REGISTER, register, "Add a region", takes),
        Route(f"unregister{title}", f"POST {root}[{one}]/unregister", may.UNREGISTER, unregister, "Remove regions"),
    ]


class HttpRoutes:
    def __init__(self, service: Service, context: Context, monitor: ActivityMonitor) -> None:
        self._admit, self._auditor = context.http_guard.admit, service.auditor
        control = ControlRoutes(service)
        self._api = _api(
            InferenceRoutes(service, context), control, FleetRoutes(service, monitor), JobRoutes(service, context.jobs)
        )
        self._document: Json | None = None
        unlisted = [
            Route("", "GET /v2/", may.METADATA, control.server_metadata, "The same as /v2"),
            Route("", "GET /openapi.json", _STATIC, self.openapi, "The API's description"),
            Route("", "GET /ui", _STATIC, console.send_page, "The console"),
            Route("", "GET /ui/", _STATIC, console.send_to_page, "A redirect to the console"),
            Route("", "GET /ui/{file}", _STATIC, console.send_file, "A file of the console"),
        ]
        self.by_pattern: dict[str, _Methods] = {}
        # Fixed paths come first, or /v2/models/stats would be a model.
        for route in sorted(itertools.chain(*self._api.values(), unlisted), key=lambda route: "{" in route.line):
            method, template = route.line.split()
            self.by_pattern.setdefault(_pattern_of(template), {})[method.encode()] = route.permission, _responder(route)
        self._find = lru_cache(1024)(self._match)

    def openapi(self, _: object = None) -> Json:
        from inferbus_gateway.http.openapi import document  # most servers are never asked

        self._document = self._document or document(self._api)
        return self._document

    def handle(self, exchange: Exchange) -> None:
        routes, arguments, model = self._find(exchange.head.target)
        if (route := routes.get(exchange.head.method)) or _allowed(exchange, routes):
            permission, handler = route or routes[_GET]
            self._check(exchange, permission, model)
            handler(exchange, *arguments)

    def screen(self, exchange: Exchange) -> None:
        routes, _, model = self._find(exchange.head.target)
        permission, _ = routes.get(exchange.head.method) or next(iter(routes.values()))
        self._check(exchange, permission, model)
        if permission.role is None:
            _refuse_body()

    def _check(self, exchange: Exchange, permission: Permission, model: str) -> None:
        try:
            self._admit(exchange, exchange.head.headers, permission)
            if model and exchange.identity is not ANYONE:
                exchange.identity.require_model(model)
        except InferError as error:
            self._auditor.note_refusal(exchange, permission, model, error)
            raise

    def _match(self, target: bytes) -> tuple[_Methods, list[str], str]:
        path = _path_of(target)
        for pattern, routes in self.by_pattern.items():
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


def _pattern_of(template: str) -> str:
    optional = template.replace(".", r"\.").replace("[", "(?:").replace("]", ")?")
    return re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", optional)


def _responder(route: Route) -> _Handler:
    """Give what calls the route's handler, and sends what it returns."""
    (kind, sends), handler = route.returns(), route.handler
    if sends and kind is None:
        return handler
    if kind is bool:
        return lambda exchange, *parts: exchange.respond(
            HTTPStatus.OK if handler(exchange, *parts) else HTTPStatus.BAD_REQUEST
        )
    return lambda exchange, *parts: exchange.respond_later(JSON_TYPE, _as_json(handler(exchange, *parts)))


async def _as_json(result: object) -> list[Buffer]:
    result = await result if inspect.isawaitable(result) else result
    return [b"" if result is None else result if isinstance(result, Buffer) else encode_json(result)]

"""How a route is declared, one HTTP request as a route sees it, and the statuses of its errors."""

import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from types import NoneType
from typing import (
    Annotated,
    Any,
    ClassVar,
    NamedTuple,
    Protocol,
    TypedDict,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

from inferbus.protocol.segments import Shared, view_of
from inferbus.protocol.tensors import Buffer
from inferbus.system.errors import Code, OverLimitError
from inferbus.system.tasks import spawn
from inferbus_gateway.access.identity import NOBODY, Permission, as_infer_error, require_trust
from inferbus_gateway.core.compression import inflate_if_small
from inferbus_gateway.core.context import QUICK_BYTES, Context
from inferbus_gateway.core.large_bodies import Body, LargeBodyReader, spawn_for
from inferbus_gateway.http.framing import Head
from inferbus_gateway.http.json_tensors import encode_json

T = TypeVar("T")

JSON_LENGTH = b"inference-header-content-length"
JSON_TYPE = b"Content-Type: application/json\r\n"
STATUS_OF = {
    Code.CANCELLED: HTTPStatus.BAD_REQUEST,
    Code.UNKNOWN: HTTPStatus.INTERNAL_SERVER_ERROR,
    Code.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    Code.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
    Code.NOT_FOUND: HTTPStatus.NOT_FOUND,
    Code.ALREADY_EXISTS: HTTPStatus.BAD_REQUEST,
    Code.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    Code.RESOURCE_EXHAUSTED: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    Code.ABORTED: HTTPStatus.SERVICE_UNAVAILABLE,
    Code.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
    Code.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    Code.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    Code.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
}

_HEADERS_OF = {Code.UNAVAILABLE: b"Retry-After: 1\r\n", Code.UNAUTHENTICATED: b"WWW-Authenticate: Bearer\r\n"}
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class Error(TypedDict):
    error: str


class Sends(NamedTuple):
    """Annotates the None of a handler that responds by itself, or the bytes of one that encodes its own JSON."""

    kind: object
    as_events: bool = False


class Route(NamedTuple):
    """The router and the OpenAPI document are both made from these.

    The handler is given the exchange, then each open part of the path. Its return annotation is the response's schema.
    A bool becomes the status 200 or 400, None an empty body, and anything else JSON, once it has been awaited.
    """

    name: str  # OpenAPI's operationId
    line: str  # the method and the path, with optional parts in square brackets. A key must be allowed its {model}
    permission: Permission
    handler: Callable[..., object]
    summary: str
    takes: object = None  # the type of its JSON body
    query: Mapping[str, str] = {}  # each parameter's meaning

    def returns(self) -> tuple[object, Sends | None]:
        function = self.handler.func if isinstance(self.handler, partial) else self.handler
        kind = get_type_hints(function, include_extras=True)["return"]
        kind = get_args(kind)[0] if get_origin(kind) is Awaitable else kind
        kind, sends = get_args(kind) if get_origin(kind) is Annotated else (kind, None)
        return None if kind is NoneType else kind, sends


class Responder(Protocol):
    """An exchange's connection."""

    context: Context
    peer_host: str

    def respond(self, exchange: "Exchange", status: int, headers: bytes, body: Sequence[Buffer]) -> None: ...

    def push(self, exchange: "Exchange", parts: Sequence[bytes]) -> None: ...

    def end_stream(self, exchange: "Exchange") -> None: ...


class Exchange:
    """One request, and the means to answer it once."""

    protocol: ClassVar[str] = "HTTP"
    __slots__ = ("_connection", "body", "head", "host", "identity", "on_abandon", "on_pressure")

    def __init__(self, connection: Responder, head: Head, body: Buffer | Shared) -> None:
        self._connection = connection
        self.host = connection.peer_host
        self.head = head
        self.body = body
        self.identity = NOBODY
        self.on_abandon: Callable[[], object] | None = None
        self.on_pressure: Callable[[bool], None] | None = None  # told when the client falls behind, and catches up

    @property
    def headers(self) -> Mapping[bytes, bytes]:
        return self.head.headers

    def respond(self, status: int, headers: bytes = b"", body: Sequence[Buffer] = ()) -> None:
        self.on_abandon = None
        self._connection.respond(self, status, headers, body)

    def fail(self, error: Exception, status: int | None = None, headers: bytes = b"") -> None:
        usual_status, usual_headers, body = describe_error(self.identity.shown(error))
        self.respond(status or usual_status, usual_headers + headers, [body])

    def respond_later(self, headers: bytes, body: Awaitable[Sequence[Buffer]]) -> None:
        async def answer() -> None:
            try:
                self.respond(HTTPStatus.OK, headers, await body)
            except Exception as error:
                self.fail(error)

        spawn(answer())

    def go_on(self, work: Coroutine[Any, Any, None]) -> None:
        """Handle the rest in a task, which ends if the client leaves."""
        self.on_abandon = spawn_for(work, self.fail).cancel

    def begin_stream(self, headers: bytes) -> None:
        framing = b"Transfer-Encoding: chunked\r\n" + self.head.connection_header
        start = STATUS_LINES[200] + headers + (framing if self.head.knows_chunks else b"Connection: close\r\n")
        self._connection.push(self, (start, b"\r\n"))

    def push(self, *parts: bytes) -> None:
        chunk = (b"%x\r\n" % sum(map(len, parts)), *parts, b"\r\n") if self.head.knows_chunks else parts
        self._connection.push(self, chunk)

    def end_stream(self) -> None:
        self.on_abandon = self.on_pressure = None
        self._connection.end_stream(self)

    def abandon(self) -> None:
        on_abandon, self.on_abandon = self.on_abandon, None
        if on_abandon is not None:
            on_abandon()

    @property
    def encoding(self) -> str | None:
        encoding = self.head.headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
        return None if encoding == "identity" else encoding

    def small_body(self, small_bytes: int = QUICK_BYTES) -> Buffer | None:
        """The body, inflated, unless it is larger than this."""
        if (encoding := self.encoding) is None:
            return view_of(self.body) if len(self.body) <= small_bytes else None
        limit_bytes = self._connection.context.limits.inflated_bytes
        return inflate_if_small(view_of(self.body), encoding, limit_bytes, small_bytes)

    def large_body_reader(self) -> LargeBodyReader:
        return LargeBodyReader(self._connection.context, self)

    def parsed_body(self, parse: Callable[[Buffer], T], small_bytes: int = QUICK_BYTES) -> Awaitable[T]:
        """Of any size. `parse` must be importable, and give few objects and little text."""
        small = self.small_body(small_bytes)

        async def parsed(body: Body) -> T:
            if small is not None:
                return parse(small)
            with self.large_body_reader() as reader:
                body = await reader.unpack(body, self.encoding)
                return await reader.parse(len(body), parse, body)

        return parsed(self.body)

    def require_trust(self, action: str) -> None:
        require_trust(action, self.host, self.head.headers, self._connection.context.trusted_peers)


class Router(Protocol):
    def handle(self, exchange: Exchange) -> None: ...

    def screen(self, exchange: Exchange) -> None:
        """Raise if a request will be refused whatever its body, which has yet to be read."""


def describe_error(error: Exception) -> tuple[int, bytes, bytes]:
    error = as_infer_error(error)
    status, headers = STATUS_OF[error.code], _HEADERS_OF.get(error.code, b"")
    if isinstance(error, OverLimitError):
        status, headers = HTTPStatus.TOO_MANY_REQUESTS, b"Retry-After: %d\r\n" % max(1, math.ceil(error.retry_after_s))
    return status, JSON_TYPE + headers, encode_json(Error(error=error.message))

"""One HTTP request as a route sees it, and the statuses of its errors."""

import math
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING, Protocol

from inferbus.errors import Code, OverLimitError
from inferbus.memory.segments import Shared, view_of
from inferbus.tasks import spawn
from inferbus.tensors import Buffer
from inferbus_gateway.access.identity import NOBODY
from inferbus_gateway.compression import inflate
from inferbus_gateway.context import as_infer_error
from inferbus_gateway.http.framing import Head
from inferbus_gateway.http.json_tensors import encode_json
from inferbus_gateway.trust import require_trust

if TYPE_CHECKING:
    from inferbus_gateway.http.connection import HttpConnection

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


class Exchange:
    """One request, and the means to answer it once."""

    __slots__ = ("_connection", "body", "head", "identity", "on_abandon", "on_pressure")

    def __init__(self, connection: "HttpConnection", head: Head, body: Buffer | Shared) -> None:
        self._connection = connection
        self.head = head
        self.body = body
        self.identity = NOBODY
        self.on_abandon: Callable[[], object] | None = None
        self.on_pressure: Callable[[bool], None] | None = None  # told when the client falls behind, and catches up

    @property
    def host(self) -> str:
        return self._connection.peer_host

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

    def begin_stream(self, headers: bytes) -> None:
        framing = b"Transfer-Encoding: chunked\r\n" + self.head.connection_header
        start = STATUS_LINES[200] + headers + (framing if self.head.knows_chunks else b"Connection: close\r\n")
        self._connection.push(self, start + b"\r\n")

    def push(self, data: bytes) -> None:
        self._connection.push(self, b"%x\r\n%s\r\n" % (len(data), data) if self.head.knows_chunks else data)

    def end_stream(self) -> None:
        self.on_abandon = self.on_pressure = None
        self._connection.end_stream(self)

    def abandon(self) -> None:
        on_abandon, self.on_abandon = self.on_abandon, None
        if on_abandon is not None:
            on_abandon()

    def inflated_body(self) -> Buffer | Shared:
        encoding, body = self.head.headers.get(b"content-encoding", b"identity").decode("latin-1").lower(), self.body
        if encoding == "identity":
            return body
        return inflate(view_of(body), encoding, self._connection.context.limits.inflated_bytes)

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
    return status, JSON_TYPE + headers, encode_json({"error": error.message})

"""Sends the console's files. They hold no data, so they need no key; the page then asks the API with the user's."""

from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from inferbus.system.errors import Code, InferError, quoted
from inferbus_gateway.http.exchange import Exchange, Sends

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# With trusted types required and none allowed, a browser refuses every way of turning text into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = (
    f"Content-Security-Policy: {_POLICY}\r\nX-Content-Type-Options: nosniff\r\nReferrer-Policy: no-referrer\r\n"
    "Cache-Control: no-cache\r\n"
)


def send_page(exchange: Exchange) -> Annotated[None, Sends(bytes)]:
    send_file(exchange, "index.html")


def send_to_page(exchange: Exchange) -> Annotated[None, Sends(bytes)]:
    """Every address in the console is relative to /ui, so that it works under a proxy's prefix."""
    exchange.respond(HTTPStatus.PERMANENT_REDIRECT, b"Location: ../ui\r\n")


def send_file(exchange: Exchange, name: str) -> Annotated[None, Sends(bytes)]:
    if name not in _files():
        raise InferError(Code.NOT_FOUND, f"the console has no file {quoted(name)}; it is at /ui")
    headers, content = _files()[name]
    exchange.respond(HTTPStatus.OK, headers, [content])


@cache
def _files() -> dict[str, tuple[bytes, bytes]]:
    return {
        path.name: (f"Content-Type: {_TYPES[path.suffix]}; charset=utf-8\r\n{_HEADERS}".encode(), path.read_bytes())
        for path in Path(__file__).parent.with_name("console").iterdir()
        if path.suffix in _TYPES
    }

"""Calls a simulated model over HTTP for less CPU than a gateway spends, so that the caller is not what is measured."""

import asyncio
import itertools
import json
from collections.abc import Sequence
from typing import Self, cast

import httptools

from inferbus_loadtest.chaos.cable import LOOPBACK

_BODY = json.dumps({"inputs": [{"name": "X", "datatype": "INT64", "shape": [1, 1], "data": [21]}]})
_ANSWER = b'"data":[42]'


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[tuple[int, bytes]] | None = None
        self._body = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_exception(ConnectionError("the gateway closed the connection"))

    def ask(self, request: bytes) -> asyncio.Future[tuple[int, bytes]]:
        self._answer, self._body = asyncio.get_running_loop().create_future(), b""
        self.transport.write(request)
        return self._answer

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_result((self._parser.get_status_code(), self._body))


class Connections:
    """As many as are needed, to each port in turn."""

    def __init__(self, ports: Sequence[int], model: str, key: str = "") -> None:
        headers = f"Host: {LOOPBACK}\r\nContent-Length: {len(_BODY)}\r\n" + f"Authorization: Bearer {key}\r\n" * bool(
            key
        )
        self._request = f"POST /v2/models/{model}/infer HTTP/1.1\r\n{headers}\r\n{_BODY}".encode()
        self._turns = itertools.cycle(ports)
        self._idle: dict[int, list[_Connection]] = {port: [] for port in ports}
        self._opened: list[_Connection] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._opened:
            connection.transport.abort()

    async def call(self) -> None:
        idle = self._idle[port := next(self._turns)]
        if idle and not idle[-1].transport.is_closing():
            connection = idle.pop()
        else:
            _, connection = await asyncio.get_running_loop().create_connection(_Connection, LOOPBACK, port)
            self._opened.append(connection)
        status, body = await connection.ask(self._request)
        idle.append(connection)
        if status != 200:
            raise ValueError(f"HTTP {status}")
        if _ANSWER not in body:
            raise ValueError("the answer has the wrong values")

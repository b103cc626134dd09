"""KServe v2 over HTTP/1.1. General clients spend more on a request than the server does, so this one is bare."""

import asyncio
import json
import ssl
from collections.abc import Sequence
from functools import partial
from typing import Any, cast
from urllib.parse import quote, urlsplit

import httptools
import numpy as np

from inferbus.protocol.arrays import DTYPES, from_array, to_array
from inferbus.protocol.tensors import Tensor
from inferbus.samples.requests import Config
from inferbus.system.errors import Code, InferError, SetupError, quoted
from inferbus.system.urls import host_and_port, without_credentials
from inferbus_loadtest.perf.loops import Call
from inferbus_loadtest.perf.target import Access, Model, Outputs, config_from_metadata

CONNECT_TIMEOUT_S = 20
MAX_KEPT_BYTES = 64 * 2**20  # of an answer that is read; under load, outputs are dropped as they come

_CODES = {401: Code.UNAUTHENTICATED, 403: Code.PERMISSION_DENIED, 429: Code.RESOURCE_EXHAUSTED}


class HttpTarget:
    protocol = "http"

    def __init__(self, url: str, access: Access) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"{'https' if access.tls else 'http'}://{url}")
            self._host = (parts.hostname or "").encode("idna").decode()
            self._port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        except (ValueError, KeyError):
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https"):
            raise SetupError(f"--url is {quoted(without_credentials(url))}; expected HOST:PORT or http://HOST:PORT")
        self._tls = (access.tls or ssl.create_default_context()) if parts.scheme == "https" else None
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        self._address = host_and_port(self._host, self._port)
        self.origin = f"{parts.scheme}://{self._address}"
        self._headers = f"Host: {self._address}\r\n" + f"Authorization: Bearer {access.key}\r\n" * bool(access.key)
        self._binary = False
        self._idle: list[_Connection] = []

    async def metadata(self, model: Model) -> dict[str, Any]:
        return await self.ask(_path(model))

    async def config(self, model: Model) -> Config:
        metadata = await self.metadata(model)
        try:
            self._binary = "binary_tensor_data" in ((await self.ask("/v2")).get("extensions") or ())
            return await self.ask(f"{_path(model)}/config")
        except InferError:
            return config_from_metadata(metadata)

    async def statistics(self, model: Model) -> list[dict[str, Any]]:
        return list((await self.ask(f"{_path(model)}/stats")).get("model_stats", ()))

    async def load(self, name: str, config: Config) -> None:
        body = json.dumps({"parameters": {"config": json.dumps(config)}}).encode()
        await self._send(self._message(f"/v2/repository/models/{quote(name, safe='')}/load", body))

    async def get(self, path: str) -> bytes:
        return await self.answer(self._message(path))

    async def ask(self, path: str) -> dict[str, Any]:
        body = await self.get(path)
        try:
            return dict(json.loads(body))
        except (ValueError, TypeError):
            raise InferError(Code.UNKNOWN, f"{self._address} answers {path} with no JSON object") from None

    def prepare(self, model: Model, inputs: Sequence[Tensor]) -> Call:
        return partial(self._send, self.encode(model, inputs))

    def encode(self, model: Model, inputs: Sequence[Tensor], as_json: bool = False) -> bytes:
        """The whole HTTP message. Its tensors are binary once `config` has found that the server takes such."""
        binary = self._binary and not as_json
        entries: list[dict[str, object]] = [{"name": t.name, "datatype": t.datatype, "shape": t.shape} for t in inputs]
        for entry, tensor in zip(entries, inputs, strict=True):
            if binary:
                entry["parameters"] = {"binary_data_size": len(tensor.view())}
            else:
                entry["data"] = _as_json(tensor)
        request = {"inputs": entries} | ({"parameters": {"binary_data_output": True}} if binary else {})
        body, headers = json.dumps(request).encode(), "Content-Type: application/json\r\n"
        if binary:
            headers = f"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: {len(body)}\r\n"
            body = b"".join([body, *(tensor.view() for tensor in inputs)])
        return self._message(f"{_path(model)}/infer", body, headers)

    async def answer(self, message: bytes) -> bytes:
        return await self._send(message, keeps_body=True)

    async def outputs(self, message: bytes) -> Outputs:
        """Sends what `encode` gave."""
        body = await self.answer(message)
        try:
            return _outputs_in(body)
        except (ValueError, KeyError, TypeError):
            problem = f"{self._address} answers with no KServe v2 response of at most {MAX_KEPT_BYTES} bytes"
            raise InferError(Code.UNKNOWN, problem) from None

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    def _message(self, path: str, body: bytes = b"", headers: str = "") -> bytes:
        method, length = ("POST", f"Content-Length: {len(body)}\r\n") if body else ("GET", "")
        return f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}{headers}{length}\r\n".encode() + body

    async def _send(self, message: bytes, keeps_body: bool = False) -> bytes:
        while self._idle and self._idle[-1].transport.is_closing():
            self._idle.pop()
        connection = self._idle.pop() if self._idle else await self._connect()
        try:
            status, body = await connection.send(message, keeps_body)
        except BaseException:
            connection.transport.abort()
            raise
        self._idle.append(connection)
        if status != 200:
            raise InferError(_CODES.get(status, Code.UNKNOWN), _complaint(status, body))
        return body

    async def _connect(self) -> "_Connection":
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                loop = asyncio.get_running_loop()
                return (await loop.create_connection(_Connection, self._host, self._port, ssl=self._tls))[1]
        except OSError as error:
            tls = isinstance(error, ssl.SSLError)
            fix = "check --ca-file and --cert-file" if tls else "start a server, or give its --url"
            raise InferError(Code.UNAVAILABLE, f"no answer from {self._address} ({error!s:.200}); {fix}") from None


class _Connection(asyncio.Protocol):
    """Carries one request at a time."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[tuple[int, bytes]] | None = None
        self._keeps_body = False
        self._body = bytearray()
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, message: bytes, keeps_body: bool) -> "asyncio.Future[tuple[int, bytes]]":
        self._answer, self._keeps_body = self._loop.create_future(), keeps_body
        if self.transport.is_closing():
            self.connection_lost(None)
        else:
            self.transport.write(message)
        return self._answer

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("the answer is not HTTP/1.1")
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._fail("the server closed the connection")

    def on_body(self, part: bytes) -> None:
        if (self._keeps_body or self._parser.get_status_code() != 200) and len(self._body) < MAX_KEPT_BYTES:
            self._body += part

    def on_message_complete(self) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_result((self._parser.get_status_code(), bytes(self._body)))
        self._body.clear()
        if not self._parser.should_keep_alive():
            self.transport.close()

    def _fail(self, problem: str) -> None:
        if self._answer is not None and not self._answer.done():
            hint = "a gRPC port needs --protocol grpc, and one with TLS needs https://"
            self._answer.set_exception(InferError(Code.UNAVAILABLE, f"{problem} ({hint})"))


def _path(model: Model) -> str:
    return f"/v2/models/{quote(model.name, safe='')}" + (f"/versions/{model.version}" if model.version else "")


def _as_json(tensor: Tensor) -> list[Any]:
    values: list[Any] = to_array(tensor).ravel().tolist()
    try:
        return [value.decode() for value in values] if tensor.datatype == "BYTES" else values
    except UnicodeDecodeError:
        problem = f"input {quoted(tensor.name)} is not text, and this server takes only JSON; use --protocol grpc"
        raise SetupError(problem) from None


def _outputs_in(body: bytes) -> Outputs:
    """Binary tensors follow the JSON and end with the body, so they are taken from the back."""
    _, json_bytes = json.JSONDecoder().raw_decode(body.decode("latin-1"))
    outputs, end = {}, len(body)
    for entry in reversed(json.loads(body[:json_bytes])["outputs"]):
        name, datatype, shape = entry["name"], entry["datatype"], tuple(entry["shape"])
        if "data" in entry:
            array = np.array(entry["data"], DTYPES[datatype]).reshape(shape)
            outputs[name] = to_array(from_array(name, array))  # which makes bytes of texts
        else:
            start = end - entry["parameters"]["binary_data_size"]
            outputs[name], end = to_array(Tensor(name, datatype, shape, body[start:end])), start
    return outputs


def _complaint(status: int, body: bytes) -> str:
    try:
        return str(json.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        return f"HTTP {status}: {body[:300].decode(errors='replace').strip()}"

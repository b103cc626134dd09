"""How commands call a gateway over HTTP."""

import argparse
import http.client
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from inferbus.cluster_file import read_cluster_file
from inferbus.errors import SetupError

DEFAULT_URL = "127.0.0.1:8000"
TIMEOUT_S = 330  # past the server's own, whose error says more


class Server:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/") if "://" in url else f"http://{url}"
        on_this_machine = urllib.parse.urlsplit(self._url).hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(*([urllib.request.ProxyHandler({})] if on_this_machine else []))

    def send(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None, timeout_s: float = TIMEOUT_S
    ) -> Any:
        try:
            request = urllib.request.Request(self._url + path, body, headers or {})
            with self._opener.open(request, timeout=timeout_s) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise SetupError(_message_of(error)) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise SetupError(f"no answer from {self._url} ({cause}); start a server, or give its --url") from None


class ModelEndpoint:
    def __init__(self, server: Server, model: str, version: str = "") -> None:
        self._server = server
        self._path = f"/v2/models/{escaped(model)}" + (f"/versions/{escaped(version)}" if version else "")

    def config(self) -> Any:
        return self._server.send(f"{self._path}/config")

    def infer(self, request: dict[str, Any], binary: bytes = b"") -> Any:
        text = json.dumps(request).encode()
        return self._server.send(
            f"{self._path}/infer", text + binary, {"Inference-Header-Content-Length": str(len(text))}
        )


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"the HTTP address (default: that of a running `inferbus up`, or {DEFAULT_URL})")


def server_from(flags: argparse.Namespace) -> Server:
    cluster = read_cluster_file()
    return Server(flags.url or os.environ.get("INFERBUS_URL") or (cluster.http if cluster else DEFAULT_URL))


def _message_of(error: urllib.error.HTTPError) -> str:
    text = error.read().decode(errors="replace")
    try:
        return str(json.loads(text)["error"])
    except (ValueError, KeyError, TypeError):
        return f"HTTP {error.code}: {text[:300].strip()}"


def escaped(text: str) -> str:
    return urllib.parse.quote(text, safe="")

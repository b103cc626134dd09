"""How commands call a gateway over HTTP."""

import argparse
import http.client
import json
import os
import ssl
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from pydantic import BaseModel, Field

from inferbus.system.cluster_file import read_cluster_file
from inferbus.system.errors import SetupError, quoted
from inferbus.system.urls import tls_context
from inferbus_cli.settings.flags import add_flags, read_settings

DEFAULT_URL = "127.0.0.1:8000"
TIMEOUT_S = 330  # past the server's own, whose error says more


class _Credentials(BaseModel):
    api_key: str = Field("", description="an API key or a JWT")
    ca_file: str = Field("", description="the authorities to trust for the server, as PEM; turns TLS on")
    cert_file: str = Field("", description="a client certificate, as PEM; turns TLS on")
    key_file: str = Field("", description="the key of that certificate")


class Server:
    def __init__(self, url: str, key: str = "", tls: ssl.SSLContext | None = None) -> None:
        self._url = (url if "://" in url else f"{'https' if tls else 'http'}://{url}").rstrip("/")
        self._key = key
        try:
            host = urllib.parse.urlsplit(self._url).hostname
        except ValueError:
            raise SetupError(f"--url is {quoted(url)}; expected HOST:PORT or http://HOST:PORT") from None
        direct = [urllib.request.ProxyHandler({})] if host in ("127.0.0.1", "localhost", "::1") else []
        self._opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=tls), *direct)

    def send(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None, timeout_s: float = TIMEOUT_S
    ) -> Any:
        try:
            request = urllib.request.Request(self._url + path, body, headers or {})
            if self._key:
                request.add_unredirected_header("Authorization", f"Bearer {self._key}")
            with self._opener.open(request, timeout=timeout_s) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            way_in = " (give --api-key, or INFERBUS_API_KEY)" * (error.code == 401 and not self._key)
            raise SetupError(_message_of(error) + way_in) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            fix = (
                "check --ca-file and --cert-file"
                if isinstance(cause, ssl.SSLError)
                else "start a server, or give its --url"
            )
            raise SetupError(f"no answer from {self._url} ({cause}); {fix}") from None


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
    add_flags(parser, _Credentials)
    parser.epilog = "Variables can give the address and credentials: --api-key is INFERBUS_API_KEY, and so on."


def server_from(flags: argparse.Namespace) -> Server:
    given = credentials_from(flags)
    return Server(url_from(flags), given.api_key, tls_from(given))


def url_from(flags: argparse.Namespace) -> str:
    cluster = read_cluster_file()
    return flags.url or os.environ.get("INFERBUS_URL") or (cluster.http if cluster else DEFAULT_URL)


def credentials_from(flags: argparse.Namespace) -> _Credentials:
    given = read_settings(_Credentials, flags)
    given.api_key = given.api_key.strip()
    if not (given.api_key.isascii() and given.api_key.isprintable()):
        raise SetupError("--api-key has characters that no key has; give it on one line")
    return given


def tls_from(given: _Credentials) -> ssl.SSLContext | None:
    files = given.ca_file, given.cert_file, given.key_file
    return tls_context(*files) if any(files) else None


def _message_of(error: urllib.error.HTTPError) -> str:
    text = error.read().decode(errors="replace")
    try:
        return str(json.loads(text)["error"])
    except (ValueError, KeyError, TypeError):
        return f"HTTP {error.code}: {text[:300].strip()}"


def escaped(text: str) -> str:
    return urllib.parse.quote(text, safe="")

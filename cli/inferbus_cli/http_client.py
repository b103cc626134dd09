"""The little of the HTTP protocol that `inferbus infer` and `inferbus demo` need."""

import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from inferbus.errors import SetupError

TIMEOUT_S = 330  # past the server's own, whose error says more


class ModelEndpoint:
    def __init__(self, server: str, model: str, version: str = "") -> None:
        self._server = server.rstrip("/") if "://" in server else f"http://{server}"
        self._path = f"/v2/models/{_escaped(model)}" + (f"/versions/{_escaped(version)}" if version else "")
        on_this_machine = urllib.parse.urlsplit(self._server).hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(*([urllib.request.ProxyHandler({})] if on_this_machine else []))

    def config(self) -> Any:
        return self._send("/config")

    def infer(self, request: dict[str, Any], binary: bytes = b"") -> Any:
        text = json.dumps(request).encode()
        return self._send("/infer", text + binary, {"Inference-Header-Content-Length": str(len(text))})

    def _send(self, action: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> Any:
        try:
            request = urllib.request.Request(self._server + self._path + action, body, headers or {})
            with self._opener.open(request, timeout=TIMEOUT_S) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise SetupError(_message_of(error)) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise SetupError(f"no answer from {self._server} ({cause}); start a server, or give its --url") from None


def _message_of(error: urllib.error.HTTPError) -> str:
    text = error.read().decode(errors="replace")
    try:
        return str(json.loads(text)["error"])
    except (ValueError, KeyError, TypeError):
        return f"HTTP {error.code}: {text[:300].strip()}"


def _escaped(text: str) -> str:
    return urllib.parse.quote(text, safe="")

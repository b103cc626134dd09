"""From a NATS URL to nats-py's options. Files are read at each connection, so renewed ones need no restart."""

import base64
import contextlib
import re
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote

from inferbus.system.errors import SetupError, quoted
from inferbus.system.urls import NATS_FILES, split_url, tls_context

MAX_FILE_BYTES = 2**20
USER_NAME = re.compile(r"[A-Za-z0-9_-]{1,48}")  # so that a process's id fits in the address of a Unix socket

# nats-py's own reader never returns from a file that holds no JWT, and misreads CRLF.
_JWT = re.compile(rb"^\s*(eyJ[\w-]+\.[\w-]+\.[\w-]+)\s*$", re.MULTILINE)
_SEED = re.compile(rb"^\s*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)


def connection_options(url: str) -> dict[str, Any]:
    """Raises `SetupError`."""
    parts, given = _split(url)
    if parts.scheme not in ("nats", "tls"):
        raise SetupError(f"a NATS URL begins with nats:// or tls://, not {quoted(parts.scheme)}; use the client port")
    if given.keys() - {*NATS_FILES, "user"}:
        raise SetupError(f"the URL has an unknown option; expected only {', '.join(NATS_FILES)} or user")
    options: dict[str, Any] = {"servers": f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"}
    if parts.password is not None:
        options |= {"user": unquote(parts.username or ""), "password": unquote(parts.password)}
    elif parts.username:
        options["token"] = unquote(parts.username)
    if files := [given.get(name, "") for name in ("ca", "cert", "key") if given.keys() & {"ca", "cert", "key"}]:
        options["tls"] = tls_context(*files)
    if path := given.get("creds"):
        jwt, pair = _find(_JWT, path, "user JWT"), _key_pair(path)
        options["user_jwt_cb"] = lambda: jwt
        options["signature_cb"] = lambda nonce: base64.b64encode(pair.sign(nonce.encode()))
    elif path := given.get("nkey"):
        options["nkeys_seed_str"] = bytes(_key_pair(path).seed).decode()
    return options


def user_of(url: str) -> str:
    """The name under which permissions know the URL's user, if it has one that is safe in a subject."""
    with contextlib.suppress(SetupError):  # connecting reports it
        parts, given = _split(url)
        name = given.get("user") or (parts.username if parts.password is not None else "")  # alone, it is a token
        if name and USER_NAME.fullmatch(name):
            return name
    return ""


def _split(url: str) -> tuple[SplitResult, dict[str, str]]:
    parts = split_url(url if "://" in url else f"nats://{url}")
    return parts, dict(reversed(parse_qsl(parts.query)))  # the first of a name wins, as in redis-py


def _key_pair(path: str) -> Any:
    import nkeys

    try:
        return nkeys.from_seed(bytearray(_find(_SEED, path, "user seed (SU...)")))
    except nkeys.NkeysError:
        raise SetupError(f"the seed in {quoted(path)} is damaged") from None


def _find(pattern: re.Pattern[bytes], path: str, what: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            text = file.read(MAX_FILE_BYTES).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise SetupError(f"cannot read {quoted(path)}: {error.strerror}") from None
    if not (found := pattern.search(text)):
        raise SetupError(f"{quoted(path)} holds no {what}")
    return found[1]

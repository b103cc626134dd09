"""Opens and closes one connection to NATS."""

import asyncio
import contextlib
from typing import Any, TypeVar

import nats.errors
from nats.aio.client import Client

from inferbus.bus.nats import subjects
from inferbus.bus.nats.credentials import connection_options
from inferbus.system.errors import Code, InferError, SetupError
from inferbus.system.urls import without_credentials

CONNECT_TIMEOUT_S = 5
LINK_ERRORS = (nats.errors.Error, OSError)

C = TypeVar("C", bound=Client)


async def connect_to_any(urls: list[str], process: str, kind: type[C], **listeners: Any) -> C:
    """Raises `InferError`. `urls` is rotated, so that the others are tried first if this server fails."""
    problems = []
    for url in list(urls):
        urls.append(urls.pop(0))
        client = kind()
        try:
            # nats-py's own reconnection gives up after some server errors, and replays stale acks.
            await client.connect(
                **connection_options(url),
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=CONNECT_TIMEOUT_S,
                inbox_prefix=subjects.private(process, "request"),
                **listeners,
            )
            _note_tls(client)
            return client
        except (*LINK_ERRORS, ValueError, SetupError) as error:
            await close_client(client)
            problems.append(f"{without_credentials(url)}: {_cause(error)}")
    raise InferError(Code.UNAVAILABLE, f"cannot connect to NATS at {'; '.join(sorted(problems))}")


async def close_client(client: Client) -> None:
    with contextlib.suppress(Exception):  # a broken connection fails to close in many ways
        async with asyncio.timeout(1):
            await client.close()
    with contextlib.suppress(AttributeError):  # with a peer that reads nothing, the socket would stay open
        client._transport._io_writer.transport.abort()  # type: ignore[union-attr]


def _note_tls(client: Any) -> None:
    """nats-py does not tell its stream that TLS has begun, so asyncio would log a warning at every close."""
    with contextlib.suppress(AttributeError):
        writer = client._transport._io_writer
        writer._protocol._over_ssl = writer.get_extra_info("sslcontext") is not None


def _cause(error: Exception) -> str:
    if isinstance(error, nats.errors.NoServersError):
        return "nothing answers there"
    if isinstance(error, ConnectionError):  # TLS 1.3 refuses a client only after the handshake
        return "it closed the connection; if it verifies clients, give a certificate that it trusts"
    return str(error) or repr(error)

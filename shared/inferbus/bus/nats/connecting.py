"""Opens and closes one connection to NATS."""

import asyncio
import contextlib
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from inferbus.bus.nats import subjects
from inferbus.bus.nats.credentials import connection_options
from inferbus.errors import Code, InferError, SetupError
from inferbus.urls import without_credentials

CONNECT_TIMEOUT_S = 5
LINK_ERRORS = (nats.errors.Error, OSError)


class TolerantClient(Client):
    """nats-py stops reading at headers or subjects that it cannot parse, and a queue would deliver those for ever."""

    async def _process_headers(self, headers: bytes | None) -> dict[str, str] | None:
        if headers and headers.startswith(b"NATS/1.0 "):
            return {"Status": headers[9:12].decode("latin-1")}  # the only one that the bus reads
        return None

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Msg:
        return Msg(self, subject.decode("latin-1"), reply.decode("latin-1"), data, headers, _sid=sid)

    async def _send_ping(self, future: "asyncio.Future[Any] | None" = None) -> None:
        """nats-py's overtakes what is buffered, so a drain would end before its UNSUB, and drop what came between."""
        self._pongs.append(future or asyncio.Future())
        await self._send_command(b"PING\r\n")
        await self._flush_pending()


async def connect_to_any(urls: list[str], process: str, kind: type[Client], **listeners: Any) -> Client:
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

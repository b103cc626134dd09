"""One connection to NATS. Only this file touches nats-py's private parts, which is why that package is pinned.

`DirectClient` leaves out the queues and tasks that nats-py puts between a socket and its user, as each costs a turn of
the loop.
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from inferbus.bus.nats import subjects
from inferbus.bus.nats.credentials import connection_options
from inferbus.system.errors import Code, InferError, SetupError
from inferbus.system.urls import without_credentials

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 5
LINK_ERRORS = (nats.errors.Error, OSError)

_MESSAGES = (b"MSG ", b"HMSG ")
_words = re.compile(r"[^ ]+").findall  # a subject may hold other white space
_has_space = re.compile(r"[ \t\r\n]").search

Handler = Callable[[Msg], None]
C = TypeVar("C", bound=Client)


class DirectClient(Client):
    def __init__(self) -> None:
        super().__init__()
        self._handlers: dict[int, Handler] = {}
        self._unread = bytearray()
        self._needed = 0  # before the next message is whole
        self._pass_on: Callable[[bytes], None] | None = None

    @property
    def reads(self) -> bool:
        """nats-py's reader ends at what it cannot parse, and leaves the connection open."""
        return self.is_connected and self._reading_task is not None and not self._reading_task.done()

    async def listen(self, subject: str, group: str, handler: Handler) -> Subscription:
        """`handler` is called as soon as a message has been read."""
        if self._pass_on is None:
            reader = cast(Any, self._transport)._io_reader
            self._pass_on, reader.feed_data = reader.feed_data, self._receive
        self._handlers[self._sid + 1] = handler  # now, since a message may come before `subscribe` returns
        return await self.subscribe(subject, group)

    def publish_now(self, messages: Iterable[tuple[str, bytes, str]]) -> None:
        """Each is a subject, a payload and a reply subject. Raises `nats.errors.Error`."""
        if not self.is_connected or self._transport is None:
            raise nats.errors.ConnectionClosedError
        parts, self._pending, self._pending_data_size = self._pending, [], 0  # what came first goes first
        for subject, payload, reply in messages:
            if _has_space(subject + reply):
                raise nats.errors.BadSubjectError
            parts += (f"PUB {subject} {reply} {len(payload)}\r\n".encode(), payload, b"\r\n")
        self._transport.write(b"".join(parts))

    def _receive(self, data: bytes) -> None:
        """Takes out the messages that have handlers, and leaves all else to nats-py."""
        if self._unread:
            self._unread += data
            if len(self._unread) < self._needed:
                return
            data, self._unread = bytes(self._unread), bytearray()
        start = self._needed = 0
        while (line_end := data.find(b"\r\n", start)) >= 0:
            end, handler = line_end + 2, None
            if data.startswith(_MESSAGES, start):
                kind, subject, sid, *rest = _words(data[start:line_end].decode("latin-1"))
                body, size, header_size = end, int(rest.pop()), int(rest.pop()) if kind == "HMSG" else 0
                if (end := body + size + 2) > len(data):
                    self._needed = end - start
                    break
                if handler := self._handlers.get(int(sid)):
                    status = _status_in(data[body : body + header_size]) if header_size else None
                    try:
                        handler(Msg(self, subject, rest[0] if rest else "", data[body + header_size : end - 2], status))
                    except Exception:
                        log.exception("handling a message on %r failed", subject)
            if handler is None and self._pass_on is not None:
                self._pass_on(data[start:end])
            start = end
        if start < len(data):
            self._unread += memoryview(data)[start:]

    def _remove_sub(self, sid: int, max_msgs: int = 0) -> None:
        super()._remove_sub(sid, max_msgs)
        self._handlers.pop(sid, None)

    async def _process_headers(self, headers: bytes | None) -> dict[str, str] | None:
        """nats-py stops reading at headers that it cannot parse."""
        return _status_in(headers or b"")

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Msg:
        """Or at subjects that are not UTF-8."""
        return Msg(self, subject.decode("latin-1"), reply.decode("latin-1"), data, headers, _sid=sid)

    async def _send_ping(self, future: "asyncio.Future[Any] | None" = None) -> None:
        """nats-py's overtakes what is buffered, so a drain would end before its UNSUB, and drop what came between."""
        self._pongs.append(future or asyncio.Future())
        await self._send_command(b"PING\r\n")
        await self._flush_pending()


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


def _status_in(headers: bytes) -> dict[str, str] | None:
    """It is the only header that the bus reads."""
    return {"Status": headers[9:12].decode("latin-1")} if headers.startswith(b"NATS/1.0 ") else None

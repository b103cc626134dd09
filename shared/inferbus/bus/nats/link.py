"""One process's connection to NATS, kept up for ever."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from inferbus.bus.nats import subjects
from inferbus.bus.nats.connection import CONNECT_TIMEOUT_S, DirectClient, close_client, connect_to_any
from inferbus.bus.nats.connection import LINK_ERRORS as LINK_ERRORS
from inferbus.bus.nats.connection import Handler as Handler
from inferbus.bus.nats.credentials import user_of
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus.transfer.pool import SHARE_FROM_BYTES

log = logging.getLogger(__name__)

RETRY_S = 0.2
ECHO_EVERY_S = 1
OUT_OF_TOUCH_S = 5  # also how long NATS waits before it gives a silent worker's requests to another
HEADROOM_BYTES = 1024  # the server counts an envelope and headers against its limit too


class NotAllowedError(nats.errors.Error):
    pass


class Link:
    """What is posted while the link is down is dropped. Its users repair that in `on_connect`."""

    def __init__(self, urls: str) -> None:
        self.user = user_of(urls.split(",")[0].strip())
        self.id = subjects.new_process(self.user)
        # Replies show `id` to callers. This is shown only to workers, so nobody can cancel or ask in another's name.
        self.caller_id = subjects.new_process(self.user)
        self.generation = 0  # changes whenever a message may have been lost
        self.max_message_bytes = 2**20 - HEADROOM_BYTES
        self.max_inline_bytes = SHARE_FROM_BYTES  # of all the tensors in one request or reply
        self.on_connect: list[Callable[[], None]] = []
        self.on_disconnect: list[Callable[[], None]] = []
        self._watches_pauses = False
        self.queue_lacks_limit = asyncio.Event()  # set by whoever makes or meets one, for `StreamMaintainer`
        self._urls = [url.strip() for url in urls.split(",")]
        random.shuffle(self._urls)
        self._echo = subjects.private(self.id, "echo")
        self._echoed_at = 0.0  # when the last echo to return was sent
        self._unechoed = 0
        self._last_error = ""
        self._nats: DirectClient | None = None
        self._opened: DirectClient | None = None
        self._handlers: dict[str, Handler] = {self._echo: self._receive_echo}
        self._subscriptions: dict[str, Subscription] = {}
        self._groups: dict[str, str] = {}
        self._changed: set[str] = set()
        self._outbox: list[tuple[str, bytes, str]] = []
        self._gatherers: dict[Callable[[], None], None] = {}
        self._will_write = self._write_failed = False
        self._trouble = asyncio.Event()
        self._subscribing = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    @property
    def connected(self) -> bool:
        return self._nats is not None

    def watch_pauses(self) -> None:
        """For a process that holds requests, which NATS gives to another if this one stands still."""
        self._watches_pauses = True

    def is_in_touch(self) -> bool:
        """If not, whatever arrives may be stale, and the connection is about to be replaced."""
        if self._watches_pauses and time.monotonic() - self._echoed_at > OUT_OF_TOUCH_S:
            self._unechoed = OUT_OF_TOUCH_S // ECHO_EVERY_S
            self._trouble.set()
        return self._unechoed < OUT_OF_TOUCH_S // ECHO_EVERY_S

    async def connect(self) -> None:
        self._opened = await self._open()

    async def open_another(self) -> Client:
        """A plain connection to the same servers, which its caller closes. It does not reconnect."""
        return await connect_to_any(self._urls, self.id, Client, error_cb=_ignore)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._task = tasks.spawn(self._keep_connected())

    async def wait_until_connected(self) -> None:
        """After `start`. Gives up silently, as what is sent next then fails with its own error."""
        await tasks.poll_until(lambda: self.connected, CONNECT_TIMEOUT_S)

    async def close(self) -> None:
        await self.flush()
        if self._task is not None:
            await tasks.end_loops(self._task)

    def post(self, subject: str, payload: bytes, reply: str = "") -> None:
        if self._nats is not None:
            self._outbox.append((subject, payload, reply))
            if not self._will_write:
                self._write_soon()

    def before_writing(self, gather: Callable[[], None]) -> None:
        """Call `gather` once this loop turn is over, so that it can post the turn's work together."""
        self._gatherers[gather] = None
        if not self._will_write:
            self._write_soon()

    async def flush(self) -> None:
        """Wait until the server has everything posted so far, or the link is lost."""
        if (client := self._nats) is not None:
            with contextlib.suppress(*LINK_ERRORS):
                while self._nats is client and (self._outbox or self._gatherers):
                    await asyncio.sleep(0.001)
                await client.flush(CONNECT_TIMEOUT_S)

    async def request(
        self, subject: str, payload: bytes, timeout_s: float, headers: dict[str, str] | None = None
    ) -> bytes:
        """Raises one of `LINK_ERRORS`."""
        if self._nats is None:
            raise nats.errors.ConnectionClosedError
        try:
            return (await self._nats.request(subject, payload, timeout_s, headers=headers)).data
        except TimeoutError:
            if f'publish to "{subject}"'.lower() in self._last_error:
                raise NotAllowedError(f"NATS does not let the user {self.user!r} publish on {subject}") from None
            raise

    async def request_while_connected(
        self, subject: str, payload: bytes, timeout_s: float, headers: dict[str, str] | None = None
    ) -> bytes:
        """As `request`, but it does not wait out its time for an answer that went with the connection."""
        generation, give_up_at = self.generation, time.monotonic() + timeout_s
        asking = asyncio.ensure_future(self.request(subject, payload, timeout_s, headers))
        try:
            while self.generation == generation and time.monotonic() < give_up_at and not asking.done():
                await asyncio.wait([asking], timeout=RETRY_S)
            if asking.done() and not asking.cancelled():
                return asking.result()
            raise nats.errors.TimeoutError if self.generation == generation else nats.errors.ConnectionClosedError
        finally:
            asking.cancel()

    async def subscribe(self, subject: str, handler: Handler, group: str = "") -> None:
        """Of all who subscribe with one `group`, only one gets each message."""
        if group:
            self._groups[subject] = group
        async with self._subscribing:
            self._handlers[subject] = handler
            if self._nats is not None:
                with contextlib.suppress(*LINK_ERRORS):  # the next connection subscribes again
                    await self._subscribe(self._nats, subject, handler)

    def listen(self, subject: str, handler: Handler | None) -> None:
        """Subscribe, or with None unsubscribe, ahead of whatever is posted from now on."""
        if handler is None:
            self._handlers.pop(subject, None)
        else:
            self._handlers[subject] = handler
        self._changed.add(subject)
        self._write_soon()

    async def unsubscribe(self, subject: str) -> None:
        """Messages that are already on their way are still handled."""
        async with self._subscribing:
            self._handlers.pop(subject, None)
            subscription = self._subscriptions.pop(subject, None)
        if subscription is not None:
            await _drain(subscription)

    async def _subscribe_and_write(self, client: DirectClient) -> None:
        changed, self._changed = self._changed, set()
        try:
            with contextlib.suppress(*LINK_ERRORS):  # the next connection subscribes again
                for subject in changed:
                    if subject in self._handlers and subject not in self._subscriptions:
                        await self._subscribe(client, subject, self._handlers[subject])
                    elif subject not in self._handlers and subject in self._subscriptions:
                        tasks.spawn(_drain(self._subscriptions.pop(subject)))
        finally:
            self._write()

    async def _subscribe(self, client: DirectClient, subject: str, handler: Handler) -> None:
        self._subscriptions[subject] = await client.listen(subject, self._groups.get(subject, ""), handler)

    async def _keep_connected(self) -> None:
        reported = ""
        while True:
            try:
                client, self._opened = self._opened or await self._open(), None
            except InferError as error:
                if error.message != reported:
                    log.warning("%s; trying again", reported := error.message)
                await asyncio.sleep(RETRY_S)
                continue
            if reported:
                log.info("connected to NATS")
            with contextlib.suppress(*LINK_ERRORS):
                await self._use(client)
            log.warning(reported := "lost the connection to NATS")

    async def _open(self) -> DirectClient:
        listeners = {"error_cb": self._note_error, "closed_cb": self._note_closed}
        return await connect_to_any(self._urls, self.id, DirectClient, **listeners)

    async def _use(self, client: DirectClient) -> None:
        try:
            async with self._subscribing:
                for subject, handler in list(self._handlers.items()):
                    await self._subscribe(client, subject, handler)
                self._nats = client
            self.generation += 1
            self._echoed_at, self._unechoed = time.monotonic(), 0
            self.max_message_bytes = client.max_payload - HEADROOM_BYTES
            self.max_inline_bytes = min(SHARE_FROM_BYTES, self.max_message_bytes // 2)
            self._write_failed = False
            self._write_soon()
            for callback in list(self.on_connect):
                callback()
            while client.reads and not self._write_failed and self.is_in_touch():
                if not await tasks.wait_for(self._trouble, ECHO_EVERY_S) and self.is_in_touch():
                    self._unechoed += 1
                    self.post(self._echo, repr(time.monotonic()).encode())
                self._trouble.clear()
        finally:
            self._nats = None
            self.generation += 1
            self._outbox.clear()
            self._subscriptions.clear()
            for callback in list(self.on_disconnect):
                callback()
            await close_client(client)

    def _write_soon(self) -> None:
        if not self._will_write and self._nats is not None:
            self._will_write = True
            self._loop.call_soon(self._write)

    def _write(self) -> None:
        if (client := self._nats) is None:
            self._will_write = False
            return
        try:
            while self._gatherers:
                gatherers, self._gatherers = self._gatherers, {}
                for gather in gatherers:
                    gather()
            if self._changed:
                tasks.spawn(self._subscribe_and_write(client))
                return
            outbox, self._outbox = self._outbox, []
            if outbox:
                client.publish_now(outbox)
        except Exception as error:  # something is lost, and a new connection has everyone repair that
            if not isinstance(error, LINK_ERRORS):
                log.exception("writing to NATS failed")
            self._write_failed = True
            self._trouble.set()
        self._will_write = False

    def _receive_echo(self, message: Msg) -> None:
        if self.is_in_touch():
            self._echoed_at, self._unechoed = float(message.data), 0

    async def _note_error(self, error: Exception) -> None:
        if self._nats is not None:
            log.warning("NATS: %r", error)
            self._last_error = str(error).lower()
            self._trouble.set()

    async def _note_closed(self) -> None:
        self._trouble.set()


async def _ignore(error: Exception) -> None:
    """The call that it concerns fails too."""


async def _drain(subscription: Subscription) -> None:
    with contextlib.suppress(*LINK_ERRORS):
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            await subscription.drain()  # type: ignore[no-untyped-call]

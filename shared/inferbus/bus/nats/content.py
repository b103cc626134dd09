"""Models' content in JetStream's object store: pieces of a few megabytes, each named by its SHA-256.

Pieces bound the memory of a transfer, let a broken one resume, and are sent once however many files hold them.
"""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import TypeVar

import nats.errors
from nats.aio.client import Client
from nats.js.errors import APIError

from inferbus.bus.nats.connection import close_client
from inferbus.bus.nats.link import LINK_ERRORS, RETRY_S, Link
from inferbus.bus.nats.objects import Objects, digest_of, holds_chunks, subjects_of
from inferbus.system.errors import Code, InferError

T = TypeVar("T")

PATIENCE_S = 30  # for NATS to come back

_INDEX = "pushed"
_TEMPORARY = (None, 10008, 10039, 10058, 10059)  # JetStream, a leader or the bucket is not there yet, or just now is


class NatsContentStore:
    """It has a connection of its own, so that no request waits behind weights. Failures are `InferError`s."""

    def __init__(self, link: Link) -> None:
        self.sent_bytes = 0
        self._link = link
        self._objects: Objects | None = None
        self._opening = asyncio.Lock()
        self._sending = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def put(self, data: bytes) -> str:
        digest = await asyncio.to_thread(digest_of, data)

        async def put(objects: Objects) -> None:
            if not await objects.has(digest):
                await objects.put(digest, digest, data)
                self.sent_bytes += len(data)

        async with self._sending.setdefault(digest, asyncio.Lock()):
            await self._insist(put)
        return digest

    async def has(self, digest: str) -> bool:
        return await self._insist(lambda objects: objects.has(digest))

    async def get(self, digest: str) -> bytes:
        if (stored := await self._insist(lambda objects: objects.get(digest))) is None:
            raise InferError(Code.NOT_FOUND, f"NATS has lost piece {digest[:12]}")
        if await asyncio.to_thread(digest_of, data := stored[1]) != digest:
            await self._purge(subjects_of(digest, digest))  # or the next push would not replace it
            raise InferError(Code.NOT_FOUND, f"piece {digest[:12]} in NATS does not match its digest")
        return data

    async def read_index(self, patience_s: float = PATIENCE_S) -> str:
        for _ in range(2):  # it may have been replaced and collected while it was read
            stored = await self._insist(lambda objects: objects.get(_INDEX), patience_s)
            if stored and digest_of(stored[1]) == stored[0]:
                return stored[1].decode()
        return ""

    async def write_index(self, text: str) -> None:
        data = text.encode()
        await self._insist(lambda objects: objects.put(_INDEX, digest_of(data), data))

    async def keep_only(self, digests: Collection[str]) -> None:
        kept = {subject for digest in digests for subject in subjects_of(digest, digest)}
        kept.update(subjects_of(_INDEX, digest_of((await self.read_index()).encode())))
        await self._purge(set(await self._insist(Objects.subjects)) - kept)

    async def close(self) -> None:
        objects, self._objects = self._objects, None
        if objects is not None:
            await close_client(objects.client)

    async def _purge(self, subjects: Collection[str]) -> None:
        # Names go first, so that a piece never seems to be there without its bytes.
        for subject in sorted(subjects, key=holds_chunks):
            await self._insist(partial(Objects.purge, subject=subject))

    async def _insist(self, step: Callable[[Objects], Awaitable[T]], patience_s: float = PATIENCE_S) -> T:
        """Repeat a step across restarts of NATS."""
        give_up_at = None
        while True:
            try:
                objects = await self._open()
                return await _while_connected(objects.client, step(objects))
            except (*LINK_ERRORS, InferError) as error:
                if isinstance(error, APIError) and error.err_code not in _TEMPORARY:
                    message = f"NATS refuses to store models ({error.description}); check JetStream's disk and limits"
                    raise InferError(Code.RESOURCE_EXHAUSTED, message) from None
                if isinstance(error, TimeoutError):  # the connection may be dead without knowing it
                    await self.close()
                if time.monotonic() >= (give_up_at := give_up_at or time.monotonic() + patience_s):
                    cause = str(error) or "it does not answer"
                    raise InferError(Code.UNAVAILABLE, f"cannot use JetStream's object store: {cause}") from None
                await asyncio.sleep(RETRY_S)

    async def _open(self) -> Objects:
        async with self._opening:
            if self._objects is None or not self._objects.client.is_connected:
                await self.close()
                self._objects = Objects(await self._link.open_another())
            return self._objects


async def _while_connected(client: Client, step: Awaitable[T]) -> T:
    """The library would go on waiting for an answer that can no longer come."""
    running = asyncio.ensure_future(step)
    try:
        while client.is_connected and not running.done():
            await asyncio.wait([running], timeout=RETRY_S)
        if not running.done() or running.cancelled():
            raise nats.errors.ConnectionClosedError
        return running.result()
    finally:
        running.cancel()

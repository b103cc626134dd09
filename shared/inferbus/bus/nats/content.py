"""Models' content in JetStream's object store: pieces of a few megabytes, each named by its SHA-256.

Pieces bound the memory of a transfer, let a broken one resume, and are sent once however many files hold them.
"""

import asyncio
import base64
import contextlib
import hashlib
import io
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

import nats.errors
from nats.aio.client import Client
from nats.js import api, errors
from nats.js.object_store import ObjectStore

from inferbus.bus.nats.connecting import close_client
from inferbus.bus.nats.link import LINK_ERRORS, RETRY_S, Link
from inferbus.errors import Code, InferError

T = TypeVar("T")

PIECE_BYTES = 4 * 2**20
PATIENCE_S = 30  # for NATS to come back
STEP_TIMEOUT_S = 60  # for one piece

_BUCKET = "inferbus_v1_models"
_STREAM = f"OBJ_{_BUCKET}"
_CHUNKS, _METADATA = f"$O.{_BUCKET}.C.", f"$O.{_BUCKET}.M."
_INDEX = "pushed"
_REPLICAS = 3
_TEMPORARY = (10008, 10039)  # no leader yet, and JetStream not up yet


class ContentStore:
    """It has a connection of its own, so that no request waits behind weights. Failures are `InferError`s."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._client: Client | None = None
        self._bucket: ObjectStore | None = None
        self._opening = asyncio.Lock()
        self.sent_bytes = 0

    async def put(self, data: bytes) -> str:
        digest = await asyncio.to_thread(_digest_of, data)
        if not await self.has(digest):
            await self._insist(lambda bucket: self._put(bucket, digest, data), create=True)
            self.sent_bytes += len(data)
        return digest

    async def has(self, digest: str) -> bool:
        async def look(bucket: ObjectStore) -> bool:
            with contextlib.suppress(errors.ObjectNotFoundError):
                return bool(await bucket.get_info(digest))
            return False

        return bool(await self._insist(look))

    async def get(self, digest: str) -> bytes:
        data = await self._insist(lambda bucket: self._get(bucket, digest))
        if data is None:
            raise InferError(Code.NOT_FOUND, f"NATS has lost piece {digest[:12]}")
        if await asyncio.to_thread(_digest_of, data) != digest:
            await self._insist(lambda bucket: bucket.delete(digest))  # or the next push would not replace it
            raise InferError(Code.NOT_FOUND, f"piece {digest[:12]} in NATS does not match its digest")
        return data

    async def read_index(self, patience_s: float = PATIENCE_S) -> str:
        """The one object that is not named by its content. Empty if it was never written."""
        return (await self._insist(lambda bucket: self._get(bucket, _INDEX), patience_s=patience_s) or b"").decode()

    async def write_index(self, text: str) -> None:
        await self._insist(lambda bucket: self._put(bucket, _INDEX, text.encode()), create=True)

    async def keep_only(self, digests: Collection[str]) -> None:
        """Also clears what broken uploads have left, so nothing may be uploading meanwhile."""

        async def find_garbage(bucket: ObjectStore) -> list[str]:
            kept = set()
            with contextlib.suppress(errors.NotFoundError):
                for each in await bucket.list(ignore_deletes=True):
                    if each.name == _INDEX or each.name in digests:
                        kept |= {_CHUNKS + each.nuid, _METADATA + base64.urlsafe_b64encode(each.name.encode()).decode()}
            stream = await self._connection.jetstream().stream_info(_STREAM, subjects_filter=">")
            # Names go first, so that a piece never seems to be there without its bytes.
            return sorted(set(stream.state.subjects or ()) - kept, key=lambda subject: subject.startswith(_CHUNKS))

        for subject in await self._insist(find_garbage) or ():

            async def purge(_: ObjectStore, subject: str = subject) -> None:
                await self._connection.jetstream().purge_stream(_STREAM, subject=subject)

            await self._insist(purge)

    async def close(self) -> None:
        client, self._client, self._bucket = self._client, None, None
        if client is not None:
            await close_client(client)

    @property
    def _connection(self) -> Client:
        if self._client is None:
            raise nats.errors.ConnectionClosedError
        return self._client

    async def _put(self, bucket: ObjectStore, name: str, data: bytes) -> None:
        options = api.ObjectMetaOptions(max_chunk_size=min(2**19, self._connection.max_payload // 2))
        await bucket.put(name, data, api.ObjectMeta(name=name, options=options))

    async def _get(self, bucket: ObjectStore, name: str) -> bytes | None:
        received = io.BytesIO()
        try:
            result = await bucket.get(name, received)
        except errors.ObjectNotFoundError:
            return None
        except errors.DigestMismatchError:
            return b""
        if received.tell() != result.info.size:  # the library ends quietly when its connection does
            raise nats.errors.ConnectionClosedError
        return received.getvalue()

    async def _insist(
        self, step: Callable[[ObjectStore], Awaitable[T]], create: bool = False, patience_s: float = PATIENCE_S
    ) -> T | None:
        """Repeat a step across restarts of NATS. None says that nothing was ever stored."""
        give_up_at = None
        while True:
            client = None
            try:
                async with asyncio.timeout(STEP_TIMEOUT_S):
                    bucket, client = await self._open(create), self._client
                    return await step(bucket) if bucket else None
            except (*LINK_ERRORS, InferError) as error:
                refused = isinstance(error, errors.APIError) and not isinstance(error, errors.NotFoundError)
                if refused and (code := getattr(error, "err_code", None)) and code not in _TEMPORARY:
                    message = f"NATS refuses to store models ({error}); check JetStream's disk space and limits"
                    raise InferError(Code.RESOURCE_EXHAUSTED, message) from None
                give_up_at = give_up_at or time.monotonic() + patience_s
                if client is self._client:  # another step may have replaced it already
                    await self.close()
                if time.monotonic() >= give_up_at:
                    cause = str(error) or "it does not answer"
                    raise InferError(Code.UNAVAILABLE, f"cannot use JetStream's object store: {cause}") from None
                await asyncio.sleep(RETRY_S)

    async def _open(self, create: bool) -> ObjectStore | None:
        async with self._opening:
            if self._client is None or not self._client.is_connected:
                await self.close()
                self._client = await self._link.open_another()
            stream = self._client.jetstream()
            if self._bucket is None:
                with contextlib.suppress(errors.BucketNotFoundError):
                    self._bucket = await stream.object_store(_BUCKET)
            if self._bucket is None and create:
                try:
                    self._bucket = await stream.create_object_store(_BUCKET, storage="file", replicas=_REPLICAS)
                except errors.APIError:  # not so many servers
                    self._bucket = await stream.create_object_store(_BUCKET, storage="file")
            return self._bucket


def _digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()

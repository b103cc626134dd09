"""One bucket of JetStream's object store, in the format that NATS's own tools read.

nats-py's client makes nats-server read its way through the whole bucket for each object that it gets or lists. So here
an object's chunks have a subject made from its name, and its description says where in the stream they lie.
"""

import asyncio
import base64
import contextlib
import hashlib
import json
from datetime import UTC, datetime

from nats.aio.client import Client
from nats.js import api, errors

BUCKET = "inferbus_v1_models"
TIMEOUT_S = 60

_STREAM = f"OBJ_{BUCKET}"
_CHUNKS, _NAMES = f"$O.{BUCKET}.C.", f"$O.{BUCKET}.M."
_CHUNK_BYTES = 2**19
_REPLICAS = 3
_NO_STREAM = 10059
_REPLACE = {api.Header.ROLLUP.value: "sub"}


class Objects:
    """Calls raise the errors of nats-py."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._stream = client.jetstream(timeout=TIMEOUT_S)

    async def has(self, name: str) -> bool:
        return bool(await self.subjects(_name_subject(name)))

    async def put(self, name: str, digest: str, data: bytes) -> None:
        """One at a time for each digest. What the name stood for until now stays, until it is purged."""
        await self._ensure_bucket()
        if await self.subjects(subject := _CHUNKS + digest):  # of an attempt that broke off
            await self.purge(subject)
        size = min(_CHUNK_BYTES, self.client.max_payload // 2)
        sending = (self._stream.publish(subject, data[start : start + size]) for start in range(0, len(data), size))
        places = [ack.seq for ack in await asyncio.gather(*sending)]
        info = api.ObjectInfo(
            name=name,
            bucket=BUCKET,
            nuid=digest,
            description=json.dumps(places),
            size=len(data),
            chunks=len(places),
            mtime=datetime.now(UTC).isoformat(),
            digest=f"SHA-256={base64.urlsafe_b64encode(bytes.fromhex(digest)).decode()}",
        )
        await self._stream.publish(_name_subject(name), json.dumps(info.as_dict()).encode(), headers=_REPLACE)

    async def get(self, name: str) -> tuple[str, bytes] | None:
        """What is there of an object, with the digest that it was stored with."""
        try:
            info = json.loads((await self._stream.get_last_msg(_STREAM, _name_subject(name))).data or b"{}")
        except errors.NotFoundError:
            return None
        with contextlib.suppress(errors.NotFoundError, KeyError, TypeError, ValueError):
            places = json.loads(info["description"])
            chunks = await asyncio.gather(*(self._stream.get_msg(_STREAM, place) for place in places))
            return info["nuid"], b"".join(chunk.data or b"" for chunk in chunks)
        return "", b""

    async def subjects(self, pattern: str = ">") -> list[str]:
        found: list[str] = []
        while True:
            query = json.dumps({"subjects_filter": pattern, "offset": len(found)}).encode()
            answer = json.loads((await self.client.request(f"$JS.API.STREAM.INFO.{_STREAM}", query, TIMEOUT_S)).data)
            if (error := answer.get("error")) and error.get("err_code") != _NO_STREAM:
                raise errors.APIError(error.get("code"), error.get("description"), error.get("err_code"))
            found += (page := answer.get("state", {}).get("subjects", ()))
            if not page or len(found) >= answer.get("total", 0):
                return found

    async def purge(self, subject: str) -> None:
        await self._stream.purge_stream(_STREAM, subject=subject)

    async def _ensure_bucket(self) -> None:
        try:
            await self._stream.object_store(BUCKET)
        except errors.BucketNotFoundError:
            try:
                await self._stream.create_object_store(BUCKET, storage="file", replicas=_REPLICAS)
            except errors.APIError:  # not so many servers
                await self._stream.create_object_store(BUCKET, storage="file")


def subjects_of(name: str, digest: str) -> tuple[str, str]:
    """The name's, then the chunks'."""
    return _name_subject(name), _CHUNKS + digest


def holds_chunks(subject: str) -> bool:
    return subject.startswith(_CHUNKS)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _name_subject(name: str) -> str:
    return _NAMES + base64.urlsafe_b64encode(name.encode()).decode()

"""A second copy, in JetStream's files, of the orders that say which version may answer.

It outlives a Redis that is wiped while no process runs, and it reaches a worker that is cut off from Redis alone.
Every gateway and worker keeps it, so none has to be there.
"""

import asyncio
import contextlib
import hashlib
import logging
import time
import zlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from inferbus.bus.nats.link import LINK_ERRORS, Link
from inferbus.bus.nats.subjects import STORE
from inferbus.registry import orders, rollouts
from inferbus.registry.base import tell_all
from inferbus.registry.redis import POLL_S, RedisRegistry
from inferbus.registry.stamps import Stamped
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, quoted

log = logging.getLogger(__name__)

STREAM = "inferbus_orders_v1"
KEPT = (rollouts.PREFIX, orders.MODEL_PREFIX, orders.PUSHED, orders.PUSH_TRIAL)
TIMEOUT_S = 2
LOOK_EVERY_S = 0.25
REDIS_FIRST_S = 0.5
RETRY_S = 5  # after a write has failed

_SUBJECT = f"{STORE}.orders"
_CONFIG = {"name": STREAM, "subjects": [f"{_SUBJECT}.*"], "storage": "file", "max_msgs_per_subject": 1}
_MISSING = (10037, 10059)  # a message, the stream
_CONFLICTS = (10071, 10164)
_TOO_FEW_SERVERS = (10005, 10023, 10074)


class _Message(msgspec.Struct):
    seq: int
    data: bytes = b""


@contextlib.asynccontextmanager
async def backing_up(registry: RedisRegistry, storage: Link, queues: Link) -> AsyncIterator[None]:
    """After a break in `queues`, the registry is in doubt until one of the two copies has been read again."""
    backup = _Backup(registry, storage, queues)
    running = tasks.spawn(backup.keep())
    try:
        yield
    finally:
        await tasks.end_loops(running)


class _Backup:
    def __init__(self, registry: RedisRegistry, link: Link, queues: Link) -> None:
        self._registry, self._contact = registry, registry.contact
        self._link, self._queues = link, queues
        self._stored: dict[str, Stamped] = {}
        self._sequences: dict[str, int] = {}  # of each key's message
        self._last_sequence = 0
        self._created = ""  # tells one life of the stream from the next
        self._read_in: int | None = None  # which generation of the link
        self._saved: object = None  # the registry's orders, when last they were all here
        self._retry_at = 0.0
        self._problem = ""
        self._wake = asyncio.Event()
        self._contact.in_doubt = True
        registry.on_change.append(self._wake.set)
        link.on_connect.append(self._wake.set)
        queues.on_connect.append(self._wake.set)
        queues.on_disconnect.append(lambda: self._set_doubt(True))

    async def keep(self) -> None:
        while True:
            self._wake.clear()
            try:
                await self._attend()
            except InferError as error:
                if error.message != self._problem and self._link.connected:
                    log.warning("%s; trying again", error)
                self._problem = error.message
            await tasks.wait_for(self._wake, LOOK_EVERY_S)

    async def _attend(self) -> None:
        queues_in = self._queues.generation if self._queues.connected and self._contact.in_doubt else None
        # JetStream may be in an election. But a process that starts needs both, as Redis may have been wiped.
        if queues_in is not None and self._read_in is not None and await self._redis_answers():
            self._set_doubt(queues_in != self._queues.generation)
            queues_in = None
        if not self._link.connected:
            return
        generation = self._link.generation
        due = self._registry.stamped is not self._saved and time.monotonic() >= self._retry_at
        may_have_news = self._contact.is_silent or self._registry.refusal or generation != self._read_in
        if queues_in is not None or may_have_news or (due and self._lacking()):
            await self._read()
            self._read_in = generation
            if queues_in is not None:
                self._set_doubt(queues_in != self._queues.generation)
        if due:
            await self._save()

    async def _redis_answers(self) -> bool:
        async def refresh() -> None:
            with contextlib.suppress(InferError):
                await self._registry.refresh()

        asked_at = time.monotonic()
        await asyncio.wait([tasks.spawn(refresh())], timeout=REDIS_FIRST_S)
        return self._contact.read_at >= asked_at

    def _set_doubt(self, in_doubt: bool) -> None:
        if self._contact.in_doubt != in_doubt:
            self._contact.in_doubt = in_doubt
            tell_all(self._registry.on_change)

    def _lacking(self) -> dict[str, Stamped]:
        """Between equal stamps Redis decides, so only a process that hears from it may."""
        margin = 0 if time.monotonic() - self._contact.read_at < POLL_S else 1
        return {
            key: order
            for key, order in self._registry.stamped.items()
            if key.startswith(KEPT) and order != (stored := self._stored.get(key))
            if stored is None or order.stamp >= stored.stamp + margin
        }

    async def _read(self) -> None:
        info = await self._ask(f"$JS.API.STREAM.INFO.{STREAM}", b"", _MISSING) or {}
        if info.get("created", "") != self._created:
            self._created, self._last_sequence = info.get("created", ""), 0
            self._stored, self._sequences, self._saved = {}, {}, None
        while info and self._last_sequence < info["state"]["last_seq"]:
            which = msgspec.json.encode({"seq": self._last_sequence + 1, "next_by_subj": f"{_SUBJECT}.*"})
            if (found := await self._ask(f"$JS.API.STREAM.MSG.GET.{STREAM}", which, _MISSING)) is None:
                break
            self._take(msgspec.convert(found["message"], _Message))
        self._registry.adopt(self._stored)

    def _take(self, message: _Message) -> None:
        self._last_sequence = message.seq
        try:
            key, order = msgspec.msgpack.decode(zlib.decompress(message.data), type=tuple[str, Stamped])
        except (zlib.error, msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("ignoring message %d of the stream %s: %s", message.seq, STREAM, error)
        else:
            self._stored[key], self._sequences[key] = order, message.seq

    async def _save(self) -> None:
        current, outcomes, failure = self._registry.stamped, [], None
        for key, order in self._lacking().items():
            try:
                outcomes.append(await self._write(key, order))
            except InferError as error:  # the next may be smaller
                failure = InferError(error.code, f"only Redis has the order {quoted(key)}, as {error}")
        if failure is not None:
            self._retry_at = time.monotonic() + RETRY_S
            raise failure
        if all(outcomes):
            self._saved, self._problem = current, ""

    async def _write(self, key: str, order: Stamped) -> bool:
        """False if another process was quicker, perhaps with something newer."""
        if not self._created:
            create = f"$JS.API.STREAM.CREATE.{STREAM}"
            replicated = msgspec.json.encode(_CONFIG | {"num_replicas": 3})
            made = await self._ask(create, replicated, _TOO_FEW_SERVERS)
            self._created = (made or await self._ask(create, msgspec.json.encode(_CONFIG), ()))["created"]
        subject = f"{_SUBJECT}.{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        replacing = {"Nats-Expected-Last-Subject-Sequence": str(self._sequences.get(key, 0))}
        if ack := await self._ask(subject, zlib.compress(msgspec.msgpack.encode((key, order))), _CONFLICTS, replacing):
            self._stored[key], self._sequences[key] = order, ack["seq"]
        return ack is not None

    async def _ask(
        self, subject: str, payload: bytes, expected: tuple[int, ...], headers: dict[str, str] | None = None
    ) -> Any:
        """None for one of the `expected` errors."""
        try:
            answer = msgspec.json.decode(await self._link.request_while_connected(subject, payload, TIMEOUT_S, headers))
        except LINK_ERRORS as error:
            answer = {"error": {"description": str(error) or "it does not answer"}}
        if (problem := answer.get("error")) and problem.get("err_code") not in expected:
            raise InferError(Code.UNAVAILABLE, f"cannot use JetStream's stream {STREAM}: {problem.get('description')}")
        return None if problem else answer

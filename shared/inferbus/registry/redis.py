"""The registry of a cluster."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Generic, TypeVar

import pydantic

from inferbus.registry import scripts
from inferbus.registry.base import LEASE_S, REMEMBER_S, tell_all
from inferbus.registry.catalog import Catalog
from inferbus.registry.records import LATEST, WAITING, Counter, Counts, WorkerRecord
from inferbus.registry.redis_client import RedisClient
from inferbus.registry.stamps import Contact, Stamped, newer, texts_of
from inferbus.system import tasks
from inferbus.system.errors import InferError

log = logging.getLogger(__name__)

T = TypeVar("T")

POLL_S = 1
RETRY_S = 0.25
PIECE_BYTES = 4 * 2**20  # of stored files, so that no command holds Redis up


class RedisRegistry:
    def __init__(self, url: str, lease_s: float = LEASE_S) -> None:
        self.catalog = Catalog()
        self.is_read = False
        self.on_change: list[Callable[[], None]] = []
        self.refusal = ""
        self.contact = Contact(read_at=time.monotonic())
        self.stamped: Mapping[str, Stamped] = {}  # the orders, with those that were removed
        self._cataloged: Mapping[str, Stamped] = self.stamped
        self._knows_better = False  # than Redis, of some order
        self._lease_s = lease_s
        self._redis = RedisClient(url)
        self._follower: asyncio.Task[None] | None = None
        self._epoch = b""
        self._records: dict[bytes, tuple[bytes, WorkerRecord]] = {}  # with their revisions
        self._live: set[bytes] = set()
        self._leased: set[bytes] = set()  # those that were live at the last reading, without the benefit of doubt
        self._doubt_until = 0.0
        self._orders_revision = b""
        self._catalog_reading = _SharedReading(self._read_catalog)
        self._counts_reading = _SharedReading(self._read_counts)

    def follow(self) -> None:
        self._follower = tasks.spawn(self._keep_following())

    async def announce(self, worker: WorkerRecord) -> None:
        record, revision = worker.model_dump_json(), secrets.token_hex(8)
        await self.run(
            scripts.ANNOUNCE, worker.id, record, revision, _ms(self._lease_s), _ms(REMEMBER_S), scripts.CHANGES
        )

    async def renew(self, worker_id: str) -> bool:
        return bool(await self.run(scripts.RENEW, worker_id, _ms(self._lease_s), scripts.CHANGES))

    async def leave(self, worker_id: str) -> None:
        await self.run(scripts.RENEW, worker_id, 0, scripts.CHANGES)

    async def add_counts(self, worker_id: str, sequence: int, counts: Counts) -> None:
        waiting = [(counter, value) for counter, value in counts.items() if counter.name == WAITING]
        added = [
            (_field(counter), str(value), counter.name == LATEST)
            for counter, value in counts.items()
            if counter.name != WAITING
        ]
        await self.run(scripts.ADD_COUNTS, worker_id, sequence, json.dumps(waiting), json.dumps(added))

    async def counts(self) -> Counts:
        return dict(await self._counts_reading.get())

    async def _read_counts(self) -> Counts:
        totals, held = await self.run(scripts.COUNTS)
        counts = {_counter_of(key): int(value) for key, value in zip(totals[::2], totals[1::2], strict=True)}
        for waiting in held:
            for fields, value in json.loads(waiting):
                counts[Counter(*fields)] = counts.get(Counter(*fields), 0) + value
        return counts

    async def put_metrics(self, worker_id: str, text: str) -> None:
        await self.run(scripts.PUT_METRICS, worker_id, text)

    async def metrics(self) -> list[str]:
        return [text.decode() for text in await self.run(scripts.METRICS)]

    async def put_order(self, key: str, text: str | None) -> None:
        known = self.stamped[key].stamp if key in self.stamped else 0
        await self.run(scripts.PUT_ORDER, key, text or "", known, secrets.token_hex(8), scripts.CHANGES)
        await self.refresh()

    def amend_order(self, key: str, text: str) -> None:
        self.adopt({key: Stamped(self.stamped[key].stamp + 1, text)})

    def adopt(self, orders: Mapping[str, Stamped]) -> None:
        """Take what is newer in another copy. Redis gets it at the next reading."""
        if news := newer(orders, self.stamped):
            self.stamped, self._knows_better = {**self.stamped, **news}, True
            self.contact.is_late = self.contact.is_silent
            self._update_catalog()

    async def put_files(self, key: str, packed: bytes | memoryview) -> None:
        await self.run(scripts.PUT_FIRST_PIECE, bytes(packed[:PIECE_BYTES]), keys=[scripts.files_key(key)])
        for index, start in enumerate(range(PIECE_BYTES, len(packed), PIECE_BYTES), 1):
            await self._redis.ask("HSET", scripts.files_key(key), index, bytes(packed[start : start + PIECE_BYTES]))

    async def read_files(self, key: str) -> bytes:
        pieces: list[bytes] = []
        while piece := await self._redis.ask("HGET", scripts.files_key(key), len(pieces)):
            pieces.append(piece)
        return await asyncio.to_thread(b"".join, pieces) if len(pieces) > 1 else b"".join(pieces)

    async def append_audit(self, kind: str, text: str, kept: int) -> None:
        await self.run(scripts.APPEND, text, kept, keys=[scripts.audit_key(kind)])

    async def read_audit(self, kind: str) -> list[str]:
        stored = await self._redis.ask("LRANGE", scripts.audit_key(kind), 0, -1)
        return [text.decode(errors="replace") for text in stored]

    async def claim(self, role: str, holder: str, for_s: float) -> bool:
        return bool(await self.run(scripts.CLAIM, holder, _ms(for_s), keys=[scripts.role_key(role)]))

    async def close(self) -> None:
        if self._follower is not None:
            await tasks.end_loops(self._follower)
        await self._redis.close()

    async def run(self, script: str, *arguments: str | bytes | int, keys: Sequence[str] = scripts.KEYS) -> Any:
        return await self._redis.ask("EVAL", script, len(keys), *keys, *arguments)

    async def _keep_following(self) -> None:
        reported = False
        while True:
            try:
                async with contextlib.aclosing(self._redis.news(scripts.CHANGES, POLL_S)) as changes:
                    async for _ in changes:
                        await self.refresh()
                        reported = False
            except InferError as error:
                if not reported:
                    log.warning("%s; using the last known models", error)
                reported = True
                self._doubt_until = time.monotonic() + self._lease_s
                await asyncio.sleep(RETRY_S)

    async def refresh(self) -> None:
        await self._catalog_reading.get()
        self.is_read = True

    async def _read_catalog(self) -> None:
        began_at = time.monotonic()
        epoch, orders_revision, roll, refusal = await self.run(scripts.ROLL, _ms(REMEMBER_S))
        self._note_refusal(refusal.decode(errors="replace"))
        if (self._epoch and epoch != self._epoch) or (self._orders_revision and not orders_revision):
            self._doubt_until = time.monotonic() + self._lease_s
        stored = await self._read_orders() if orders_revision != self._orders_revision or self._knows_better else None
        self._epoch = epoch
        records, live = {}, {worker for worker, _, is_live in roll if is_live}
        for worker, revision, _ in roll:
            if worker in self._records and self._records[worker][0] == revision:
                records[worker] = self._records[worker]
            elif record := await self._read_record(worker):
                records[worker] = revision, record
        if self.refusal or self._leased - records.keys():  # only eviction takes a live worker's record
            self._doubt_until = time.monotonic() + self._lease_s
        self._leased = live & records.keys()
        if time.monotonic() < self._doubt_until:
            # A missing lease may only mean that its worker has yet to get a renewal through.
            records, live = self._records | records, self._live | live
        lacking = {} if stored is None else newer(self.stamped, stored)
        if stored is not None and stored | lacking != self.stamped:
            self.stamped, self.contact.is_late = stored | lacking, self.contact.is_absent
        self._orders_revision, self.contact.read_at = orders_revision, began_at
        if (records, live) != (self._records, self._live) or self.stamped is not self._cataloged:
            self._records, self._live = records, live
            self._update_catalog()
        if stored is not None:
            self._knows_better = bool(lacking)
        if lacking and not self.refusal:
            await self.run(scripts.RESTORE_ORDERS, json.dumps(lacking), secrets.token_hex(8), scripts.CHANGES)

    async def _read_orders(self) -> dict[str, Stamped]:
        texts, stamps = (dict(zip(each[::2], each[1::2], strict=True)) for each in await self.run(scripts.READ_ORDERS))
        return {key.decode(): Stamped(int(stamps.get(key, 0)), texts.get(key, b"").decode()) for key in texts | stamps}

    def _update_catalog(self) -> None:
        orders = self.catalog.orders if self.stamped is self._cataloged else texts_of(self.stamped)
        self._cataloged = self.stamped
        self.catalog = Catalog(
            [record for worker, (_, record) in self._records.items() if worker in self._live],
            [record for worker, (_, record) in self._records.items() if worker not in self._live],
            orders,
        )
        tell_all(self.on_change)

    def _note_refusal(self, words: str) -> None:
        earlier, self.refusal = self.refusal, words and self._redis.note_refusal(words)
        if self._follower is not None and self.refusal != earlier:  # a command has its own error, if it must write
            if self.refusal:
                log.warning("%s. Inference goes on with the last known models", self.refusal)
            else:
                log.info("Redis takes writes again")

    async def _read_record(self, worker: bytes) -> WorkerRecord | None:
        try:
            return WorkerRecord.model_validate_json(await self._redis.ask("HGET", scripts.WORKERS_KEY, worker) or b"")
        except pydantic.ValidationError as error:
            log.warning("ignoring the record of worker %r: %s", worker, error.errors()[0]["msg"])
            return None


class _SharedReading(Generic[T]):
    """One reading at a time, so that an older one never lands last. All who ask meanwhile share the next."""

    def __init__(self, read: Callable[[], Awaitable[T]]) -> None:
        self._read = read
        self._turn = asyncio.Lock()
        self._begun = self._finished = 0
        self._outcome: T | InferError

    async def get(self) -> T:
        too_old = self._begun
        async with self._turn:
            if self._finished <= too_old:
                self._begun += 1
                try:
                    self._outcome = await self._read()
                except InferError as error:
                    self._outcome = error
                self._finished = self._begun
        if isinstance(self._outcome, InferError):
            raise InferError(self._outcome.code, self._outcome.message)
        return self._outcome


@lru_cache(2**14)
def _field(counter: Counter) -> str:
    return json.dumps(counter)


def _ms(seconds: float) -> int:
    return int(seconds * 1000)


@lru_cache(2**16)  # gateways read every counter again and again, and keep several readings
def _counter_of(key: bytes) -> Counter:
    return Counter(*json.loads(key))

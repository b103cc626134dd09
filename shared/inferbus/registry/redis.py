"""The registry of a cluster."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Any

import pydantic
from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from inferbus import tasks
from inferbus.errors import Code, InferError, SetupError
from inferbus.registry import scripts
from inferbus.registry.base import LEASE_S, REMEMBER_S, tell_all
from inferbus.registry.catalog import Catalog
from inferbus.registry.records import LATEST, WAITING, Counter, Counts, WorkerRecord
from inferbus.urls import without_credentials

log = logging.getLogger(__name__)

TIMEOUT_S = 2
POLL_S = 1
RETRY_S = 0.25
PIECE_BYTES = 4 * 2**20  # of stored files, so that no command holds Redis up

_REDIS_ERRORS = (RedisError, OSError)


class RedisRegistry:
    def __init__(self, url: str, lease_s: float = LEASE_S) -> None:
        self.catalog = Catalog()
        self.is_read = False
        self.on_change: list[Callable[[], None]] = []
        self._address = without_credentials(url)
        self._lease_s = lease_s
        try:
            # One retry replaces a pooled connection that a restart has broken.
            self._redis: Any = Redis.from_url(
                url, socket_timeout=TIMEOUT_S, socket_connect_timeout=TIMEOUT_S, retry=Retry(NoBackoff(), 1)
            )
        except ValueError:
            raise SetupError(f"the Redis URL for {self._address} is not like redis://HOST:6379") from None
        self._follower: asyncio.Task[None] | None = None
        self._epoch = b""
        self._records: dict[bytes, tuple[bytes, WorkerRecord]] = {}  # with their revisions
        self._live: set[bytes] = set()
        self._doubt_until = 0.0
        self._orders_revision = b""
        self._refreshing = asyncio.Lock()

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
        await self.run(scripts.PUT_ORDER, key, text or "", secrets.token_hex(8), scripts.CHANGES)
        await self.refresh()

    async def put_files(self, key: str, packed: bytes) -> None:
        await self.run(scripts.PUT_FIRST_PIECE, packed[:PIECE_BYTES], keys=[scripts.files_key(key)])
        for index, start in enumerate(range(PIECE_BYTES, len(packed), PIECE_BYTES), 1):
            await self._ask(self._redis.hset(scripts.files_key(key), index, packed[start : start + PIECE_BYTES]))

    async def read_files(self, key: str) -> bytes:
        pieces: list[bytes] = []
        while piece := await self._ask(self._redis.hget(scripts.files_key(key), len(pieces))):
            pieces.append(piece)
        return b"".join(pieces)

    async def append_audit(self, shelf: str, text: str, kept: int) -> None:
        await self.run(scripts.APPEND, text, kept, keys=[scripts.audit_key(shelf)])

    async def read_audit(self, shelf: str) -> list[str]:
        stored = await self._ask(self._redis.lrange(scripts.audit_key(shelf), 0, -1))
        return [text.decode(errors="replace") for text in stored]

    async def claim(self, role: str, holder: str, for_s: float) -> bool:
        return bool(await self.run(scripts.CLAIM, holder, _ms(for_s), keys=[scripts.role_key(role)]))

    async def close(self) -> None:
        if self._follower is not None:
            await tasks.end_loops(self._follower)
        await self._redis.aclose()

    async def run(self, script: str, *arguments: str | bytes | int, keys: Sequence[str] = scripts.KEYS) -> Any:
        """Run Lua. Others keep records of their own beside the registry's, under their own `keys`."""
        return await self._ask(self._redis.eval(script, len(keys), *keys, *arguments))

    async def _ask(self, command: Awaitable[Any]) -> Any:
        try:
            return await command
        except _REDIS_ERRORS as error:
            raise InferError(Code.UNAVAILABLE, f"cannot use Redis at {self._address}: {error}") from None

    async def _keep_following(self) -> None:
        reported = False
        while True:
            try:
                async with self._redis.pubsub() as changes:
                    await changes.subscribe(scripts.CHANGES)
                    while True:
                        await self.refresh()
                        reported = False
                        await changes.get_message(timeout=POLL_S)
            except (InferError, *_REDIS_ERRORS) as error:
                if not reported:
                    log.warning("cannot follow Redis at %s (%s); using the last known models", self._address, error)
                reported = True
                self._doubt_until = time.monotonic() + self._lease_s
                await asyncio.sleep(RETRY_S)

    async def refresh(self) -> None:
        async with self._refreshing:  # or an older reading could land last
            await self._read_catalog()
        self.is_read = True

    async def _read_catalog(self) -> None:
        epoch, orders_revision, roll = await self.run(scripts.ROLL, _ms(REMEMBER_S))
        orders = self.catalog.orders
        if (self._epoch and epoch != self._epoch) or (self._orders_revision and not orders_revision):
            self._doubt_until = time.monotonic() + self._lease_s
            if orders:
                orders_revision = (revision_text := secrets.token_hex(8)).encode()
                await self.run(scripts.RESTORE_ORDERS, json.dumps(orders), revision_text, scripts.CHANGES)
        if orders_revision != self._orders_revision:
            stored = await self._ask(self._redis.hgetall(scripts.ORDERS_KEY))
            orders = {key.decode(): text.decode() for key, text in stored.items()}
        self._epoch = epoch
        records, live = {}, {worker for worker, _, is_live in roll if is_live}
        for worker, revision, _ in roll:
            if worker in self._records and self._records[worker][0] == revision:
                records[worker] = self._records[worker]
            elif record := await self._read_record(worker):
                records[worker] = revision, record
        if time.monotonic() < self._doubt_until:
            # Redis was wiped or away, so a missing lease may only mean that its worker is yet to renew it.
            records, live = self._records | records, self._live | live
        if (records, live, orders_revision) != (self._records, self._live, self._orders_revision):
            self._records, self._live, self._orders_revision = records, live, orders_revision
            self.catalog = Catalog(
                [record for worker, (_, record) in records.items() if worker in live],
                [record for worker, (_, record) in records.items() if worker not in live],
                orders,
            )
            tell_all(self.on_change)

    async def _read_record(self, worker: bytes) -> WorkerRecord | None:
        try:
            return WorkerRecord.model_validate_json(
                await self._ask(self._redis.hget(scripts.WORKERS_KEY, worker)) or b""
            )
        except pydantic.ValidationError as error:
            log.warning("ignoring the record of worker %r: %s", worker, error.errors()[0]["msg"])
            return None


@lru_cache(2**14)
def _field(counter: Counter) -> str:
    return json.dumps(counter)


def _ms(seconds: float) -> int:
    return int(seconds * 1000)


@lru_cache(2**16)  # gateways read every counter again and again, and keep several readings
def _counter_of(key: bytes) -> Counter:
    return Counter(*json.loads(key))

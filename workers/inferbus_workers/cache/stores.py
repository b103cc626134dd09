"""Where cached responses are kept. A store that fails only misses."""

import contextlib
import logging
import time
from collections import OrderedDict
from typing import Any, Protocol

log = logging.getLogger(__name__)

ENTRY_OVERHEAD_BYTES = 200
REDIS_TIMEOUT_S = 0.5
REDIS_REST_S = 2  # after a failure, so that requests do not each wait for one
REDIS_CONNECTIONS = 16
MAX_REDIS_ENTRY_BYTES = 64 * 2**20


class Store(Protocol):
    @property
    def max_entry_bytes(self) -> int: ...

    async def get(self, key: bytes) -> bytes | None: ...

    async def put(self, key: bytes, value: bytes) -> None: ...


class LocalStore:
    """Forgets the least recently used."""

    def __init__(self, size_bytes: int) -> None:
        self.max_entry_bytes = size_bytes - ENTRY_OVERHEAD_BYTES
        self._room = size_bytes
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()

    async def get(self, key: bytes) -> bytes | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    async def put(self, key: bytes, value: bytes) -> None:
        if key not in self._entries and len(value) <= self.max_entry_bytes:
            self._entries[key] = value
            self._room -= len(value) + ENTRY_OVERHEAD_BYTES
            while self._room < 0:
                self._room += len(self._entries.popitem(last=False)[1]) + ENTRY_OVERHEAD_BYTES


class RedisStore:
    max_entry_bytes = MAX_REDIS_ENTRY_BYTES

    def __init__(
        self, host: str, port: int, db: int, user: str, password: str, ttl_s: int, tls: dict[str, str] | None = None
    ) -> None:
        """`tls` names its files as redis-py does. With none in it, the system's authorities are trusted."""
        from redis.asyncio import BlockingConnectionPool, Redis, SSLConnection  # only here: `serve` is smaller without

        secured: dict[str, Any] = {}
        if tls is not None:
            secured = {"connection_class": SSLConnection, "ssl_check_hostname": True, **tls}
        connections = BlockingConnectionPool(
            REDIS_CONNECTIONS,
            REDIS_TIMEOUT_S,
            host=host,
            port=port,
            db=db,
            username=user or None,
            password=password or None,
            socket_timeout=REDIS_TIMEOUT_S,
            socket_connect_timeout=REDIS_TIMEOUT_S,
            **secured,
        )
        self._redis: Any = Redis(connection_pool=connections)
        self._ttl_s = ttl_s
        self._resting_until = {"GET": 0.0, "SET": 0.0}
        self._failing: set[str] = set()

    async def get(self, key: bytes) -> bytes | None:
        value: bytes | None = await self._ask("GET", key)
        return value

    async def put(self, key: bytes, value: bytes) -> None:
        await self._ask("SET", key, value, "EX", self._ttl_s)

    async def _ask(self, command: str, *arguments: object) -> Any:
        from redis import RedisError, ResponseError

        if time.monotonic() < self._resting_until[command]:
            return None
        try:
            answer = await self._redis.execute_command(command, *arguments)
        except (RedisError, OSError) as error:
            if not self._failing:
                log.warning("cannot use the response cache in Redis (%s); models run for what it lacks", error)
            # A Redis that refuses writes still has its entries.
            failed = [command] if isinstance(error, ResponseError) else list(self._resting_until)
            self._failing.update(failed)
            self._resting_until |= dict.fromkeys(failed, time.monotonic() + REDIS_REST_S)
            with contextlib.suppress(RedisError, OSError):  # after a failover, only new ones reach the primary
                await self._redis.connection_pool.disconnect(inuse_connections=False)
            return None
        self._failing.discard(command)
        return answer

"""Where cached responses are kept. A store that fails only misses."""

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
        self._resting_until = 0.0
        self._reported = False

    async def get(self, key: bytes) -> bytes | None:
        value: bytes | None = await self._ask("GET", key)
        return value

    async def put(self, key: bytes, value: bytes) -> None:
        await self._ask("SET", key, value, "EX", self._ttl_s)

    async def _ask(self, *command: object) -> Any:
        from redis import RedisError

        if time.monotonic() < self._resting_until:
            return None
        try:
            answer = await self._redis.execute_command(*command)
        except (RedisError, OSError) as error:
            if not self._reported:
                log.warning("cannot use the response cache in Redis (%s); models run for every request", error)
            self._reported, self._resting_until = True, time.monotonic() + REDIS_REST_S
            return None
        self._reported = False
        return answer

"""One process's connections to Redis. They follow a failover, and their errors name the cause and the fix."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncGenerator
from typing import Any

from redis import ReadOnlyError, RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, SetupError
from inferbus.system.urls import without_credentials

TIMEOUT_S = 2
CONNECTIONS = 32  # further calls wait for one of them
POOL_WAIT_S = 10
RECONNECT_EVERY_S = 1  # while the address leads to a replica

_REPLICA = "it is a replica, and refuses writes; wait for the failover to end, or give --redis the primary's address"
# By Redis's own words, as scripts and redis-py both alter the error's code.
_REFUSALS = {
    r"used memory > 'maxmemory'": "its memory is full, so it refuses writes; raise its maxmemory, or delete other keys",
    r"MISCONF": "it cannot write to its disk, so it refuses writes; make room on that disk, and see Redis's log",
    r"good replicas": "it has fewer replicas than its min-replicas-to-write, so it refuses writes; restore them",
    r"read only replica|Link with MASTER is down": _REPLICA,
}


class RedisClient:
    """Failures are `InferError`s."""

    def __init__(self, url: str) -> None:
        self.address = without_credentials(url)
        self._url = url
        try:
            self._redis = self._connect()
        except ValueError:
            raise SetupError(f"the Redis URL for {self.address} is not like redis://HOST:6379") from None
        self._reconnected_at = -float("inf")
        self._closing = tasks.Pending()

    async def ask(self, *command: str | bytes | int) -> Any:
        redis = self._redis
        try:
            try:
                return await redis.execute_command(*command)
            except ResponseError as error:
                if _cause(error) is _REPLICA and redis is self._redis:
                    self._reconnect()
                if _cause(error) is not _REPLICA or redis is self._redis:
                    raise
                return await self._redis.execute_command(*command)  # a replica has done none of it
        except (RedisError, OSError) as error:
            raise self._failure(error) from None

    def note_refusal(self, words: str) -> str:
        """Act on an error that a script caught, and explain it."""
        if _cause(error := ResponseError(words)) is _REPLICA:
            self._reconnect()
        return self._failure(error).message

    async def news(self, channel: str, at_least_every_s: float) -> AsyncGenerator[None, None]:
        """Yields once subscribed, after each message, and between them."""
        try:
            while True:
                redis = self._redis
                async with redis.pubsub() as messages:
                    await messages.subscribe(channel)
                    while redis is self._redis:
                        yield
                        await messages.get_message(timeout=at_least_every_s)
        except (RedisError, OSError) as error:
            raise self._failure(error) from None

    async def close(self) -> None:
        await tasks.cancel(*self._closing)
        await self._redis.aclose()

    def _connect(self) -> Any:
        # One retry replaces a pooled connection that a restart has broken.
        pool = BlockingConnectionPool.from_url(
            self._url,
            max_connections=CONNECTIONS,
            timeout=POOL_WAIT_S,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 1),
        )
        return Redis.from_pool(pool)

    def _reconnect(self) -> None:
        """After a failover the address leads to the new primary, but every open connection to the old one."""
        if time.monotonic() - self._reconnected_at >= RECONNECT_EVERY_S:
            old, self._redis, self._reconnected_at = self._redis, self._connect(), time.monotonic()
            self._closing.spawn(_close_once_unused(old))

    def _failure(self, error: Exception) -> InferError:
        return InferError(Code.UNAVAILABLE, f"cannot use Redis at {self.address}: {_cause(error)}")


def _cause(error: Exception) -> str:
    if isinstance(error, ReadOnlyError):
        return _REPLICA
    return next((cause for words, cause in _REFUSALS.items() if re.search(words, str(error))), str(error))


async def _close_once_unused(redis: Any) -> None:
    try:
        await asyncio.sleep(TIMEOUT_S)
    finally:
        with contextlib.suppress(RedisError, OSError):
            await redis.aclose()

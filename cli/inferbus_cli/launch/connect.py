"""Joins a cluster's NATS and Redis.

A tool command calls `add_broker_flags(parser)`, and then `async with connected_bus(flags)` or
`async with connected_registry(flags)`. `nats_url(flags)` and `redis_url(flags)` give one string, credentials and TLS
files included, for `Link`, `NatsBus`, `Client`, `RedisRegistry` or `Redis.from_url`. Each also takes a server's
settings in place of the flags.
"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from pydantic import BaseModel
from redis import RedisError
from redis.asyncio import ConnectionPool

from inferbus.bus.nats import NatsBus
from inferbus.bus.nats.credentials import connection_options
from inferbus.jobs.service import JobService
from inferbus.jobs.storage import JobStorage
from inferbus.jobs.store import JobStore
from inferbus.registry.backup import backing_up
from inferbus.registry.base import Registry
from inferbus.registry.orders import follow_log_settings
from inferbus.registry.redis import RedisRegistry
from inferbus.system import urls
from inferbus.system.cluster_file import read_cluster_file
from inferbus.system.errors import SetupError
from inferbus.transfer.pool import Pool
from inferbus_cli.settings.brokers import Brokers, NatsSettings, RedisSettings
from inferbus_cli.settings.flags import add_flags, read_settings

S = TypeVar("S", bound=BaseModel)


def add_broker_flags(parser: argparse.ArgumentParser, *, nats: bool = True, redis: bool = True) -> None:
    if nats:
        add_flags(parser, NatsSettings)
    if redis:
        add_flags(parser, RedisSettings)
    parser.epilog = "Each flag for a broker can also be set by a variable: --redis by INFERBUS_REDIS, and so on."


def nats_url(source: argparse.Namespace | NatsSettings) -> str:
    settings = _settings(NatsSettings, source)
    if settings.nats:
        servers = urls.nats_urls(settings.nats, dict(settings))
        for url in servers.split(","):
            connection_options(url)  # a server would otherwise try a mistake again for ever
        return servers
    # Half of one cluster and half of another would be worse than an error.
    if not _settings(RedisSettings, source).redis and (cluster := read_cluster_file()):
        return cluster.nats
    raise SetupError("give --nats (or INFERBUS_NATS), or start `inferbus up` and give neither --nats nor --redis")


def redis_url(source: argparse.Namespace | RedisSettings) -> str:
    settings = _settings(RedisSettings, source)
    if settings.redis:
        return _checked_redis_url(urls.redis_url(settings.redis, dict(settings)))
    if not _settings(NatsSettings, source).nats and (cluster := read_cluster_file()):
        return cluster.redis
    raise SetupError("give --redis (or INFERBUS_REDIS), or start `inferbus up` and give neither --nats nor --redis")


@asynccontextmanager
async def connected_bus(source: argparse.Namespace | NatsSettings) -> AsyncIterator[NatsBus]:
    bus = NatsBus(nats_url(source), Pool())
    await bus.connect()
    try:
        await bus.link.wait_until_connected()
        yield bus
    finally:
        await bus.close()


@asynccontextmanager
async def connected_registry(source: argparse.Namespace | RedisSettings) -> AsyncIterator[RedisRegistry]:
    """Its catalog has been read, and is kept up to date. Raises `InferError` if Redis cannot be reached now."""
    registry = RedisRegistry(redis_url(source))
    try:
        await registry.refresh()
        registry.follow()
        yield registry
    finally:
        await registry.close()


@asynccontextmanager
async def joined(settings: Brokers, pool: Pool) -> AsyncIterator[tuple[NatsBus, RedisRegistry]]:
    """For servers: neither broker need be up yet."""
    if not (settings.nats and settings.redis) and (settings.nats or settings.redis or not read_cluster_file()):
        raise SetupError("give both --nats and --redis (or INFERBUS_NATS and INFERBUS_REDIS), or start `inferbus up`")
    bus, registry = NatsBus(nats_url(settings), pool), RedisRegistry(redis_url(settings))
    follow_log_settings(registry)
    await bus.start()
    registry.follow()
    try:
        async with backing_up(registry, bus.storage_link, bus.link):
            yield bus, registry
    finally:
        await bus.close()
        await registry.close()


@asynccontextmanager
async def serving_jobs(bus: NatsBus, registry: Registry | None = None, owner_bytes: int = 0) -> AsyncIterator[JobStore]:
    store = JobStore(JobStorage(bus.storage_link), owner_bytes=owner_bytes)
    if bus.connected:
        await bus.storage_link.wait_until_connected()
    async with JobService(store, bus, bus.link, bus.exporter, registry):
        yield store


def _checked_redis_url(url: str) -> str:
    try:
        ConnectionPool.from_url(url).make_connection()  # type: ignore[no-untyped-call]
    except TypeError:
        raise SetupError("the Redis URL has an unknown option, or one for TLS without rediss://") from None
    except (ValueError, RedisError):
        raise SetupError("the Redis URL is not like redis://HOST:6379 or rediss://USER:PASSWORD@HOST:6379") from None
    return url


def _settings(kind: type[S], source: argparse.Namespace | BaseModel) -> S:
    return read_settings(kind, source) if isinstance(source, argparse.Namespace) else kind(**dict(source))

"""Joins a cluster's NATS and Redis."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from inferbus.bus.nats import NatsBus
from inferbus.cluster_file import read_cluster_file
from inferbus.errors import SetupError
from inferbus.memory.pool import Pool
from inferbus.registry.orders import follow_log_settings
from inferbus.registry.redis import RedisRegistry
from inferbus_cli.settings import Brokers


@asynccontextmanager
async def joined(settings: Brokers, pool: Pool) -> AsyncIterator[tuple[NatsBus, RedisRegistry]]:
    """Neither server need be up yet."""
    nats, redis = settings.nats, settings.redis
    if not (nats or redis) and (cluster := read_cluster_file()):
        nats, redis = cluster.nats, cluster.redis
    if not (nats and redis):
        raise SetupError("give both --nats and --redis (or INFERBUS_NATS and INFERBUS_REDIS), or start `inferbus up`")
    bus, registry = NatsBus(nats, pool), RedisRegistry(redis)
    follow_log_settings(registry)
    await bus.start()
    registry.follow()
    try:
        yield bus, registry
    finally:
        await bus.close()
        await registry.close()

"""A real Redis that answers reads and refuses writes, or is asked a great deal at once."""

import asyncio
import contextlib
import shutil
import signal

import pytest
from redis import Redis as Client

from inferbus.registry import redis_client, scripts
from inferbus.registry.records import Counter, ModelRecord, WorkerRecord
from inferbus.registry.redis import RedisRegistry
from inferbus.system.errors import Code, InferError
from inferbus_gateway.access.shared_limits import SharedLimits
from inferbus_loadtest.chaos.cable import Cable
from inferbus_workers.cache import stores
from kit.processes import Redis, eventually, free_port


def worker(name):
    return WorkerRecord(id=name, host="host", started=True, models={name: ModelRecord(wanted=True, pulling=True)})


@contextlib.contextmanager
def setting(client, name, value, usual=0):
    client.config_set(name, value)
    yield
    client.config_set(name, usual)


@contextlib.contextmanager
def unable_to_save(client, folder):
    (folder / "dump.rdb" / "in the way").mkdir(parents=True)
    with setting(client, "save", "3600 1", ""):
        client.bgsave()
        eventually(lambda: client.info("persistence")["rdb_last_bgsave_status"] == "err")
        yield
    shutil.rmtree(folder / "dump.rdb")


@contextlib.contextmanager
def demoted(client, _folder):
    client.replicaof("127.0.0.1", free_port())
    yield
    client.replicaof("no", "one")


REFUSALS = {
    "raise its maxmemory": lambda client, _folder: setting(client, "maxmemory", 1),
    "make room on that disk": unable_to_save,
    "min-replicas-to-write": lambda client, _folder: setting(client, "min-replicas-to-write", 1),
    "the primary's address": demoted,
}


@pytest.fixture
def client(redis):
    with Client.from_url(redis.url) as client:
        yield client


@pytest.fixture
async def connect(redis):
    made = []

    def connect(url=redis.url, lease_s=60):
        made.append(RedisRegistry(url, lease_s))
        return made[-1]

    yield connect
    for registry in made:
        await registry.close()


def age_leases(client, seconds):
    """As if so long had passed since the last write."""
    for name, _ in client.zrange(scripts.KEYS[3], 0, -1, withscores=True):
        client.zincrby(scripts.KEYS[3], -1000 * seconds, name)
    client.decrby(scripts.KEYS[10], 1000 * seconds)


@pytest.mark.parametrize("fix", REFUSALS)
async def test_workers_outlive_a_day_of_refused_writes_and_a_write_is_told_the_fix(connect, client, tmp_path, fix):
    workers, gateway, newcomer = connect(), connect(lease_s=0), connect(lease_s=0)
    for name in ("stays", "left"):
        await workers.announce(worker(name))
    await workers.leave("left")
    await gateway.refresh()
    age_leases(client, 86400)
    with REFUSALS[fix](client, tmp_path):
        for registry in (gateway, newcomer):
            await registry.refresh()
            assert list(registry.catalog.models) == ["stays"] and fix in registry.refusal
        assert await gateway.counts() == {}
        for write in (lambda: gateway.put_order("key", "text"), lambda: SharedLimits(gateway).exchange([], [])):
            with pytest.raises(InferError, match=fix) as caught:
                await write()
            assert caught.value.code is Code.UNAVAILABLE
    await gateway.put_order("key", "text")
    assert (gateway.refusal, gateway.catalog.orders, gateway.catalog.models) == ("", {"key": "text"}, {})


async def test_once_redis_takes_writes_again_workers_have_a_lease_of_time_to_renew(connect, client):
    await (gateway := connect()).announce(worker("a"))
    await gateway.refresh()
    age_leases(client, 86400)
    with setting(client, "maxmemory", 1):
        await gateway.refresh()
    await gateway.refresh()
    assert gateway.catalog.serving("a").pulling


async def test_a_worker_whose_lease_was_evicted_has_time_to_renew_it(connect, client):
    await (gateway := connect()).announce(worker("a"))
    await gateway.refresh()
    client.delete(scripts.KEYS[3])
    await gateway.refresh()
    assert gateway.catalog.serving("a").pulling


async def test_writers_readers_and_the_cache_all_follow_a_failover(connect, redis, client, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "REDIS_REST_S", 0)
    monkeypatch.setattr(stores, "REDIS_TIMEOUT_S", 30)
    await (address := Cable(redis.port)).lay()
    writer, reader = (connect(f"redis://127.0.0.1:{address.port}") for _ in range(2))
    cache = stores.RedisStore("127.0.0.1", address.port, 0, "", "", ttl_s=1000)
    await asyncio.gather(*(registry.metrics() for registry in (writer, reader) * 5), cache.get(b"key"))
    reader.follow()
    (tmp_path / "new").mkdir()
    with Redis(tmp_path / "new") as new, Client.from_url(new.url) as primary:
        address.target_port = new.port
        client.replicaof("127.0.0.1", free_port())  # so nothing new is ever seen through an old connection
        await writer.put_order("key", "text")
        while reader.catalog.orders != {"key": "text"} or not primary.pubsub_channels():
            await asyncio.sleep(0.01)
        for _ in range(2):
            await cache.put(b"key", b"value")
        assert primary.get("key") == b"value"
    address.remove()


async def test_a_full_cache_still_gives_what_it_has(redis, client, monkeypatch):
    monkeypatch.setattr(stores, "REDIS_TIMEOUT_S", 30)
    await (cache := stores.RedisStore("127.0.0.1", redis.port, 0, "", "", ttl_s=1000)).put(b"old", b"1")
    with setting(client, "maxmemory", 1):
        await cache.put(b"new", b"2")
        assert [await cache.get(key) for key in (b"old", b"new")] == [b"1", None]


async def test_a_burst_of_calls_shares_a_few_connections_and_all_succeed(connect, client):
    registry = connect()
    await asyncio.gather(*(registry.append_audit("changes", str(number), 1000) for number in range(500)))
    assert len(await registry.read_audit("changes")) == 500
    assert client.info("clients")["connected_clients"] <= redis_client.CONNECTIONS + 1


async def test_a_burst_of_readings_asks_twice_and_none_misses_what_came_before_it(connect, client):
    registry, counter = connect(), Counter("m", 1, "success")

    async def add_and_read(number):
        await registry.add_counts(str(number), 0, {counter._replace(version=number): 1})
        return (await registry.counts())[counter._replace(version=number)]

    assert await asyncio.gather(*map(add_and_read, range(50))) == [1] * 50
    client.config_resetstat()
    await asyncio.gather(*(read() for read in (registry.counts, registry.refresh) * 300))
    assert client.info("commandstats")["cmdstat_eval"]["calls"] == 4


async def test_a_burst_of_readings_from_a_frozen_redis_fails_together(connect, redis, monkeypatch):
    monkeypatch.setattr(redis_client, "TIMEOUT_S", 0.1)
    registry = connect()
    redis.child.send_signal(signal.SIGSTOP)
    try:
        async with asyncio.timeout(60):  # one after another, they would take minutes
            outcomes = await asyncio.gather(*(registry.refresh() for _ in range(3000)), return_exceptions=True)
    finally:
        redis.child.send_signal(signal.SIGCONT)
    assert {outcome.code for outcome in outcomes} == {Code.UNAVAILABLE}

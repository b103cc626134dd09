import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from redis import Redis as RedisClient

from inferbus.bus.memory import MemoryBus
from inferbus.protocol.messages import Request
from inferbus.protocol.tensors import Tensor
from inferbus_workers.cache import stores
from inferbus_workers.cache.lookup import ResponseCache
from inferbus_workers.cache.stores import ENTRY_OVERHEAD_BYTES, REDIS_REST_S, LocalStore, RedisStore
from kit.processes import Redis


async def test_the_least_recently_used_entry_goes_first():
    store = LocalStore(2 * (ENTRY_OVERHEAD_BYTES + 1))
    await store.put(b"a", b"1")
    await store.put(b"b", b"2")
    await store.get(b"a")
    await store.put(b"c", b"3")
    assert [await store.get(key) for key in (b"a", b"b", b"c")] == [b"1", None, b"3"]


@given(st.lists(st.integers(0, 1000)), st.integers(0, 1000))
def test_a_local_store_keeps_the_newest_entry_that_fits_and_never_outgrows_its_size(lengths, size):
    async def fill():
        store = LocalStore(size)
        for length in lengths:
            await store.put(b"%d" % length, bytes(length))
            assert (await store.get(b"%d" % length) is not None) == (length + ENTRY_OVERHEAD_BYTES <= size)
        return [await store.get(b"%d" % length) for length in set(lengths)]

    assert sum(len(value) + ENTRY_OVERHEAD_BYTES for value in asyncio.run(fill()) if value is not None) <= size


async def test_a_redis_that_is_away_only_misses_and_is_asked_again_after_a_rest(redis, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(stores, "REDIS_TIMEOUT_S", 30)
    store = RedisStore("127.0.0.1", redis.port, 0, "", "", ttl_s=1000)
    redis.stop()
    assert await store.get(b"key") is None
    with Redis(tmp_path, redis.port), RedisClient("127.0.0.1", redis.port) as client:
        await store.put(b"while resting", b"1")
        clock.monotonic = lambda: REDIS_REST_S
        await store.put(b"key", b"2")
        assert (client.keys(), await store.get(b"key"), 0 < client.ttl(b"key") <= 1000) == ([b"key"], b"2", True)


A, B = Tensor("A", "UINT8", (2,), b"ab"), Tensor("B", "UINT8", (1,), b"c")


async def key_of(identity=b"m", inputs=(A, B), outputs=("Y",), **fields):
    return await ResponseCache(LocalStore(0), MemoryBus(), bool).key_of(
        identity, Request("m", [*inputs], **fields), outputs
    )


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"inputs": [B, A]}, True),
        ({"id": "other", "parameters": {"priority": 1, "timeout": 5}}, True),
        ({"identity": b"reloaded"}, False),
        ({"outputs": ("Y", "Z")}, False),
        ({"parameters": {"temperature": 1}}, False),
        ({"inputs": [Tensor("A", "UINT8", (1, 2), b"ab"), B]}, False),
        ({"inputs": [Tensor("A", "INT8", (2,), b"ab"), B]}, False),
    ],
)
async def test_a_key_holds_all_that_a_model_could_answer_by_and_nothing_else(change, same):
    assert (await key_of(**change) == await key_of()) == same


async def test_an_unreadable_entry_is_a_miss():
    await (store := LocalStore(1000)).put(b"key", b"\xc1 written by something else")
    assert await ResponseCache(store, MemoryBus(), bool).find(b"key") is None

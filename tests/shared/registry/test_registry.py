"""The contract of `Registry`, held against both implementations."""

import asyncio

import pytest
from redis import Redis

from inferbus.registry.memory import MemoryRegistry
from inferbus.registry.records import LATEST, WAITING, Counter, ModelRecord, State, VersionRecord, WorkerRecord
from inferbus.registry.redis import RedisRegistry
from inferbus.system.errors import Code, InferError
from kit.processes import free_port


@pytest.fixture(params=["memory", "redis"])
async def registry(request):
    registry = MemoryRegistry() if request.param == "memory" else RedisRegistry(request.getfixturevalue("redis").url)
    registry.follow()
    yield registry
    await registry.close()


def worker(worker_id, model="m", version=1, state=State.READY):
    record = ModelRecord(wanted=True, pulling=state is State.READY, versions={version: VersionRecord(state=state)})
    return WorkerRecord(id=worker_id, host="host", started=True, models={model: record})


async def catalog_with(registry, workers):
    while len(registry.catalog.workers) != workers:
        await asyncio.sleep(0.01)
    return registry.catalog


async def test_the_catalog_shows_the_best_that_any_worker_has(registry):
    for record in (worker("a", state=State.LOADING), worker("b"), worker("c", version=2, state=State.UNAVAILABLE)):
        await registry.announce(record)
    model = (await catalog_with(registry, 3)).models["m"]
    assert {number: version.state for number, version in model.versions.items()} == {1: "READY", 2: "UNAVAILABLE"}
    assert model.pulling


async def test_the_models_of_a_worker_that_left_are_remembered_as_unavailable(registry):
    await registry.announce(worker("a", "odd {name} \n"))
    await catalog_with(registry, 1)
    await registry.leave("a")
    catalog = await catalog_with(registry, 0)
    assert (list(catalog.models), list(catalog.orphans)) == ([], ["odd {name} \n"])


async def test_a_listener_that_fails_stops_neither_the_others_nor_later_changes(registry, caplog):
    heard = []
    registry.on_change += [lambda: 1 / 0, lambda: heard.append(len(registry.catalog.workers))]
    for count, name in enumerate("ab", 1):
        await registry.announce(worker(name))
        await asyncio.wait_for(catalog_with(registry, count), 30)
    assert heard == [1, 2] and "ZeroDivisionError" in caplog.text


async def test_renewing_tells_a_worker_whether_it_is_known(registry):
    assert not await registry.renew("a")
    await registry.announce(worker("a"))
    assert await registry.renew("a")


async def test_counts_add_up_once_and_outlive_their_worker(registry):
    done, latest, waiting = (Counter("m", 1, name) for name in ("success", LATEST, WAITING))
    for name in "ab":
        await registry.announce(worker(name))
    await registry.add_counts("a", 0, {done: 2, latest: 70, waiting: 5})
    await registry.add_counts("a", 0, {done: 2, latest: 70, waiting: 5})
    await registry.add_counts("b", 0, {done: 3, latest: 60, waiting: 1})
    assert await registry.counts() == {done: 5, latest: 70, waiting: 6}
    await registry.leave("a")
    assert await registry.counts() == {done: 5, latest: 70, waiting: 1}


async def test_a_small_entry_of_files_is_never_seen_missing_while_it_is_replaced(registry):
    await registry.put_files("k", b"old")
    for _ in range(50):
        _, *read = await asyncio.gather(registry.put_files("k", b"new"), *(registry.read_files("k") for _ in range(4)))
        assert set(read) <= {b"old", b"new"}


async def test_large_files_are_read_whole_and_leave_nothing_behind(registry):
    for packed in (bytes(range(251)) * 40_000, b"small", b""):
        await registry.put_files("k", packed)
        assert await registry.read_files("k") == packed


async def test_a_role_has_one_holder(registry):
    assert [await registry.claim("role", holder, 60) for holder in "aba"] == [True, False, True]


async def test_a_redis_lease_that_is_not_renewed_runs_out(redis):
    registry = RedisRegistry(redis.url, lease_s=0.5)
    registry.follow()
    await registry.announce(worker("a"))
    while not registry.catalog.orphans:
        await asyncio.sleep(0.01)
    assert not registry.catalog.workers
    await registry.close()


async def test_an_absent_redis_is_named_without_its_password():
    registry = RedisRegistry(f"redis://:hunter2@127.0.0.1:{(port := free_port())}")
    with pytest.raises(InferError, match=f"127.0.0.1:{port}") as caught:
        await registry.counts()
    assert caught.value.code is Code.UNAVAILABLE and "hunter2" not in caught.value.message
    await registry.close()


async def test_orders_outlive_a_wipe_of_redis(redis):
    survivor, newcomer = RedisRegistry(redis.url), RedisRegistry(redis.url)
    survivor.follow()
    await survivor.announce(worker("a"))
    await survivor.put_order("model:m", "load")
    with Redis.from_url(redis.url) as raw:
        raw.flushall()
    newcomer.follow()
    while not newcomer.catalog.orders:
        await asyncio.sleep(0.01)
    assert newcomer.catalog.orders == survivor.catalog.orders == {"model:m": "load"}
    for registry in (survivor, newcomer):
        await registry.close()


@pytest.mark.parametrize("latest", ["rolled back", None])
@pytest.mark.parametrize("first_back", [0, 1])
async def test_a_stale_copy_does_not_undo_an_order_after_a_wipe(redis, latest, first_back):
    stale, current = both = RedisRegistry(redis.url), RedisRegistry(redis.url)
    await stale.put_order("rollout:m", "trying"), await current.put_order("rollout:m", latest)
    with Redis.from_url(redis.url) as raw:
        raw.flushall()
    for turn in range(3):
        await both[(first_back + turn) % 2].refresh()
        assert current.catalog.orders.get("rollout:m") == latest
    assert stale.catalog.orders.get("rollout:m") == latest
    await stale.close(), await current.close()


async def test_a_redis_that_goes_back_in_time_is_brought_forward(redis):
    survivor, newcomer = RedisRegistry(redis.url), RedisRegistry(redis.url)
    with Redis.from_url(redis.url) as raw:
        await survivor.put_order("rollout:m", "trying")
        lagging = {key: raw.dump(key) for key in raw.scan_iter()}
        await survivor.put_order("rollout:m", "rolled back")
        for key, value in lagging.items():
            raw.restore(key, 0, value, replace=True)
    await survivor.refresh(), await newcomer.refresh()
    assert survivor.catalog.orders == newcomer.catalog.orders == {"rollout:m": "rolled back"}
    await survivor.close(), await newcomer.close()


async def test_what_release_0_1_0_writes_and_removes_is_followed(redis):
    registry = RedisRegistry(redis.url)
    await registry.put_order("rollout:stamped", "trying")
    with Redis.from_url(redis.url) as raw:
        for revision, orders in enumerate([{"rollout:stamped": "held", "rollout:bare": "held"}, {}]):
            raw.delete(key := "{inferbus:v1}:orders"), raw.set(f"{key}-revision", revision)
            for name, text in orders.items():
                raw.hset(key, name, text)
            await registry.refresh()
            assert registry.catalog.orders == orders
    await registry.close()

"""Several gateways' limiters and copies of the keys, on one real Redis."""

import asyncio
import signal
import time
from datetime import UTC, datetime

import pytest
from redis import Redis

from inferbus.registry.redis import RedisRegistry
from inferbus.system import tasks
from inferbus.system.errors import OverLimitError
from inferbus_gateway.access import limiter
from inferbus_gateway.access.accounts import Accounts
from inferbus_gateway.access.allowances import TokenLease
from inferbus_gateway.access.key_store import ENTRIES_KEY, PREFIX, KeyStore
from inferbus_gateway.access.limiter import Limiter, Waiter
from inferbus_gateway.access.records import AccessConfig, Key, Quota
from inferbus_gateway.access.shared_limits import SharedLimits

SLOW = 1e-3  # a rate at which nothing refills within a test


class Gateway:
    def __init__(self, registry):
        self.accounts, self.limiter = Accounts(time.monotonic), Limiter(SharedLimits(registry))
        self.running = tasks.spawn(self.limiter.run())

    async def admits(self, rows=1, model="m", then=lambda: None):
        account, decided = self.accounts.of("a", model), asyncio.Future()
        try:
            if self.limiter.enter(account, rows):
                return then() or True
        except OverLimitError:
            return False
        self.limiter.wait(Waiter(account, rows, lambda refusal: decided.set_result(not (refusal or then()))))
        return await decided

    def leave(self):
        self.limiter.leave(self.accounts.of("a", "m").tenant.slots)


@pytest.fixture
async def registry(redis):
    yield (registry := RedisRegistry(redis.url))
    await registry.close()


@pytest.fixture
async def gateways(registry, monkeypatch):
    monkeypatch.setattr(limiter, "PATIENCE_S", 60)  # a slow machine must not pass for a lost Redis
    monkeypatch.setattr(limiter, "TIDY_S", 0.1)
    three = [Gateway(registry) for _ in range(3)]

    def limited(**limits):
        for gateway in three:
            gateway.accounts.set_limits({"a": Quota(**limits)})
        return three

    yield limited
    await tasks.end_loops(*(gateway.running for gateway in three))


async def until(condition):
    while not await condition():
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("rows", [1, 3])
async def test_three_gateways_share_one_burst_exactly(gateways, rows):
    three = gateways(rate=SLOW, burst=30, unit="rows")
    admitted = sum(await asyncio.gather(*(gateway.admits(rows) for gateway in three * 40)))
    assert admitted == 30 // rows


async def test_a_flood_gets_no_more_than_the_rate_and_few_requests_ask_redis(gateways, redis):
    three, began_at, tries, admitted = gateways(rate=2000, burst=2000), time.monotonic(), 0, 0
    while admitted < 3000:
        admitted += sum(await asyncio.gather(*(gateway.admits() for gateway in three * 50)))
        tries += 150
    assert admitted <= 2000 + 2000 * (time.monotonic() - began_at)
    with Redis.from_url(redis.url) as client:
        assert client.info("commandstats")["cmdstat_eval"]["calls"] < tries / 10


@pytest.mark.parametrize(("offered", "admitted", "most_asks"), [(3000, 100, 70), (150, 100, 300), (90, 90, 100)])
def test_what_three_gateways_admit_and_how_often_they_ask_for_it(offered, admitted, most_asks):
    """A second's figures, over a minute on a fake clock. The bucket is Redis's script in short."""
    token_leases = [TokenLease("a", "", False, rate=100, burst=100, now=0) for _ in range(3)]
    level, asks, spent = 0.0, 0, 0
    for number in range(60 * offered):
        now, token_lease, level = number / offered, token_leases[number % 3], min(level + 100 / offered, 100)
        if not token_lease.tokens and not token_lease.is_stale(now) and token_lease.wait_s(1, now):
            token_lease.refused += 1
            continue
        if token_lease.tokens <= token_lease.low:
            ask, asks = token_lease.ask([] if token_lease.tokens else [1], now), asks + 1
            granted = min(ask.most, int(level))
            token_lease.receive(max(granted, 0), level := level - granted, now)
        if token_lease.tokens:
            token_lease.tokens, spent = token_lease.tokens - 1, spent + 1
    assert spent / 60 == pytest.approx(admitted, rel=0.01) and asks / 60 <= most_asks


async def test_tokens_that_a_gateway_took_and_did_not_use_go_back(gateways):
    one, other, _ = gateways(rate=SLOW, burst=20, model_rates={"scarce": SLOW})
    assert sum(await asyncio.gather(*(one.admits(model="scarce") for _ in range(20)))) == 1
    for _ in range(19):
        await until(other.admits)
    assert not any([await one.admits(), await other.admits()])


async def test_requests_that_wait_for_redis_go_in_order(gateways):
    one, started = gateways(rate=1e6, unit="rows")[0], []

    async def ask(number):
        await asyncio.sleep(number // 10 * 0.001)
        asked.append(number)
        assert await one.admits(1 + number % 7, then=lambda: started.append(number))

    asked = []
    await asyncio.gather(*map(ask, range(300)))
    assert started == asked


async def test_the_cap_on_requests_in_flight_is_shared_and_a_slot_moves_when_it_is_free(gateways):
    one, other, third = gateways(max_in_flight=4)
    assert sum(await asyncio.gather(*(one.admits() for _ in range(3)))) == 3
    assert sum(await asyncio.gather(*(gateway.admits() for gateway in (other, third) * 5))) == 1
    one.leave()
    await until(third.admits)
    assert not any([await gateway.admits() for gateway in (one, other, third)])


async def test_the_slots_of_a_gateway_that_has_died_are_freed(gateways, redis):
    with Redis.from_url(redis.url) as client:
        client.hset(f'{PREFIX}:slots:"a"', mapping={"dead": "[2, 1]", "alive": f"[1, {time.time() + 600}]"})
    one = gateways(max_in_flight=3)[0]
    assert [await one.admits() for _ in range(3)] == [True, True, False]


async def test_while_redis_hangs_each_gateway_limits_alone_and_then_they_share_again(
    gateways, redis, monkeypatch, caplog
):
    one, other, _ = gateways(rate=SLOW, burst=3)
    monkeypatch.setattr(limiter, "PATIENCE_S", 0.05)
    redis.child.send_signal(signal.SIGSTOP)
    try:
        assert [await gateway.admits() for gateway in (one, other) * 4] == [True] * 6 + [False] * 2
    finally:
        monkeypatch.setattr(limiter, "PATIENCE_S", 60)
        caplog.set_level("INFO")
        redis.child.send_signal(signal.SIGCONT)
    while caplog.text.count("through Redis again") < 2:
        await asyncio.sleep(0.01)
    gateways(rate=SLOW, burst=4)
    assert sum([await gateway.admits() for gateway in (one, other) * 4]) == 4


@pytest.mark.parametrize("stale_first", [True, False])
async def test_a_stale_copy_cannot_bring_a_revoked_key_back_after_a_wipe(registry, redis, stale_first):
    stale, fresh, new = (KeyStore(registry) for _ in range(3))
    key = Key(name="k", tenant="k", role="infer", models=["*"], sha256="0" * 64)
    await fresh.save(AccessConfig(keys=[key], limits={"k": Quota(rate=1)}))
    await stale.refresh()
    await fresh.refresh()
    await fresh.save(
        wanted := AccessConfig(keys=[key.model_copy(update={"revoked": datetime.now(UTC)})], limits={"k": Quota()})
    )
    await fresh.refresh()
    with Redis.from_url(redis.url) as client:
        client.flushall()
    for store in (stale, fresh, stale, new) if stale_first else (fresh, stale, new):
        await store.refresh()
    assert [store.access_config().model_dump() for store in (stale, fresh, new)] == [wanted.model_dump()] * 3


async def test_a_key_that_cannot_be_read_opens_nothing(registry, redis):
    with Redis.from_url(redis.url) as client:
        client.hset(ENTRIES_KEY, "key:new", '0000000000000001{"role": "emperor"}')
    await (store := KeyStore(registry)).refresh()
    assert (store.has_had_keys, store.access_config().keys) == (True, [])

"""The limits and replicas of streams, on real NATS servers."""

import asyncio
import contextlib
import json

import pytest

from inferbus.bus.nats import NatsBus, jetstream, subjects, upkeep
from inferbus.bus.nats.content import NatsContentStore
from inferbus.bus.nats.upkeep import StreamMaintainer, maintaining_streams
from inferbus.bus.nats_users import ROOM_PROBE
from inferbus.caller import Caller
from inferbus.jobs.storage import JobStorage
from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError
from inferbus.transfer.pool import Pool
from inferbus_cli.launch.local_brokers import find_program
from kit.processes import Process, free_port

MIB = 2**20
ANSWER = Reply([Tensor("Y", "UINT8", (1,), b"y")], 1)


def nats_server(folder, name, port, **options):
    jetstream = {"store_dir": str(folder / name), "max_memory_store": 17 * MIB}
    config = {"server_name": name, "listen": f"127.0.0.1:{port}", "jetstream": jetstream, **options}
    (path := folder / f"{name}.conf").write_text(json.dumps(config, indent=1))
    server = Process([find_program("nats-server"), "--config", path], folder / f"{name}.log")
    server.wait_for_log("Server is ready")
    return server


@contextlib.asynccontextmanager
async def connected(port):
    await (bus := NatsBus(f"nats://127.0.0.1:{port}", Pool())).connect()
    await bus.link.wait_until_connected()
    try:
        yield bus
    finally:
        await bus.close()


@pytest.fixture
async def bus(tmp_path):
    with nats_server(tmp_path, "nats", port := free_port()):
        async with connected(port) as bus:
            yield bus


async def api(bus, operation, body=None):
    return jetstream.checked(await jetstream.ask(bus.link, operation, body, 30))


async def configs(bus):
    return {each["config"]["name"]: each["config"] for each in (await api(bus, "STREAM.LIST"))["streams"]}


async def limits(bus):
    return {name: config["max_bytes"] for name, config in (await configs(bus)).items()}


async def until(condition):
    while True:
        with contextlib.suppress(jetstream.JetStreamError, InferError, KeyError):
            if await condition():
                return
        await asyncio.sleep(0.05)


async def redis_refuses(*_):
    raise InferError(Code.UNAVAILABLE, "Redis is full")


async def never_my_turn(*_):
    return False


def ask(caller, model, size=1):
    return asyncio.ensure_future(caller.wait_for(Request(model, [Tensor("X", "UINT8", (size,), bytes(size))])))


async def test_a_backlog_fills_only_its_own_queue_and_its_sender_is_told(bus):
    async def all_are_limited():
        return list((await limits(bus)).values()) == [2 * MIB] * 4

    async with maintaining_streams(bus, never_my_turn):
        await bus.consume("slow", 0, lambda _delivery: None)
        await bus.consume("quick", 1, lambda delivery: delivery.respond(ANSWER))
        await until(all_are_limited)
    flood = [ask(Caller(bus), "slow", 100_000) for _ in range(200)]
    error = (await flood[-1]).error
    assert error.code is Code.UNAVAILABLE and "the queue of model 'slow' is full; retry later" in error.message
    assert "error" not in json.loads(await bus.link.request(subjects.requests("quick"), bytes(500_000), 30))
    for request in flood:
        request.cancel()
    await asyncio.gather(*flood, return_exceptions=True)


async def test_shares_shrink_as_queues_are_made_and_grow_again_as_they_go(bus, caplog):
    maintainer = StreamMaintainer(bus.link)
    for models, share in ((1, 8 * MIB), (3, 4 * MIB), (4, 2 * MIB), (40, MIB // 4)):
        for number in range(models):
            await jetstream.ensure_queue(bus.link, str(number))
        await maintainer.maintain()
        assert list((await limits(bus)).values()) == [share] * models
    assert "raise its max_memory_store" in caplog.text
    for number in range(1, 40):
        await api(bus, f"STREAM.DELETE.{subjects.stream(str(number))}")
    await maintainer.maintain()
    assert list((await limits(bus)).values()) == [8 * MIB]


async def test_a_busy_queue_among_many_idle_ones_gets_half_of_their_room_until_it_rests(bus, monkeypatch):
    for number in range(40):
        await jetstream.ensure_queue(bus.link, str(number))
    await bus.link.request(subjects.requests("0"), b"", 30)
    await api(bus, f"STREAM.MSG.DELETE.{subjects.stream('0')}", {"seq": 1})
    await (maintainer := StreamMaintainer(bus.link)).maintain()
    assert list((await limits(bus)).values()) == [4 * MIB] + [MIB // 8] * 39
    monkeypatch.setattr(upkeep, "BUSY_FOR_S", 0)
    await maintainer.maintain()
    assert list((await limits(bus)).values()) == [MIB // 4] * 40


async def test_queues_beyond_the_first_page_get_limits_too(bus, monkeypatch):
    monkeypatch.setattr(upkeep, "MIN_QUEUE_BYTES", 1)
    for number in range(300):
        await api(bus, f"STREAM.CREATE.inferbus_v1_{number}", {"name": f"inferbus_v1_{number}", "storage": "memory"})
    await StreamMaintainer(bus.link).maintain()
    for number in (0, 99):  # the first and the last by name
        assert (await api(bus, f"STREAM.INFO.inferbus_v1_{number}"))["config"]["max_bytes"] == 2**15


async def test_what_an_operator_has_set_stays_and_a_probe_that_was_left_goes(bus):
    own = {
        "inferbus_v1_tuned": {"max_bytes": MIB + 1},
        "inferbus_v1_described": {"description": "mine"},
        "another_application": {},
    }
    for name, config in (own | {ROOM_PROBE: {"max_bytes": 14 * MIB}}).items():
        await api(bus, f"STREAM.CREATE.{name}", {"name": name, "storage": "memory", **config})
    await jetstream.ensure_queue(bus.link, "edited")
    await (maintainer := StreamMaintainer(bus.link)).maintain()
    edited = (await configs(bus))["inferbus_v1_edited"]
    assert edited["max_bytes"] == 8 * MIB
    await api(bus, "STREAM.UPDATE.inferbus_v1_edited", edited | {"max_bytes": 12345})
    await maintainer.maintain()
    assert await limits(bus) == dict(zip(own, (MIB + 1, -1, -1), strict=True)) | {"inferbus_v1_edited": 12345}


async def test_each_request_in_a_queue_that_is_over_its_new_limit_is_still_answered(bus):
    """As in a queue of release 0.1.0, which has none."""

    async def all_are_queued():
        return (await api(bus, f"STREAM.INFO.{subjects.stream('m')}"))["state"]["bytes"] > 6_000_000

    consumer = await bus.consume("m", 0, lambda delivery: delivery.respond(ANSWER))
    backlog = [ask(Caller(bus), "m", 100_000) for _ in range(60)]
    await until(all_are_queued)
    await StreamMaintainer(bus.link).maintain()
    assert (await limits(bus))[subjects.stream("m")] == 4 * MIB
    consumer.resize(8, takes_all_waiting=False)
    assert [reply.outputs[0].name for reply in await asyncio.gather(*backlog)] == ["Y"] * 60


async def test_what_was_made_while_a_server_was_down_regains_its_replicas_and_keeps_its_content(tmp_path, monkeypatch):
    monkeypatch.setattr(upkeep, "EVERY_S", 0.5)
    monkeypatch.setattr(upkeep, "MAX_BACK_OFF_S", 1)
    ports, routes = ([free_port() for _ in range(3)] for _ in range(2))

    def node(number):
        others = [f"nats://127.0.0.1:{route}" for route in routes]
        cluster = {"name": "c", "listen": f"127.0.0.1:{routes[number]}", "routes": others}
        return nats_server(tmp_path, f"n{number}", ports[number], cluster=cluster)

    async def jobs_have_streams():
        return not await JobStorage(bus.link).ensure_streams()

    async def all_have_three():
        questions = [f"STREAM.INFO.{name}" for name in names] + [f"CONSUMER.INFO.{subjects.stream('m')}.workers"]
        clusters = [(await api(bus, each))["cluster"] for each in questions]
        return all([other["current"] for other in each["replicas"]] == [True, True] for each in clusters)

    with node(0), node(1):
        async with connected(ports[0]) as bus, contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((content := NatsContentStore(bus.link)).close)
            consumer = await bus.consume("m", 0, lambda delivery: delivery.respond(ANSWER))
            await until(jobs_have_streams)
            digest, waiting = await content.put(b"weights"), ask(Caller(bus), "m")
            names = await configs(bus)
            assert len(names) >= 6 and {config["num_replicas"] for config in names.values()} == {1}
            async with maintaining_streams(bus, redis_refuses):
                with node(2):
                    await until(all_have_three)
                    consumer.resize(1, takes_all_waiting=False)
                    assert (await waiting).outputs[0].name == "Y" and await content.get(digest) == b"weights"

"""What only the NATS bus can lose: callers, replies, queues and tensors."""

import asyncio
import gc

import nats as nats_py
import pytest

from inferbus.bus.nats import NatsBus, subjects
from inferbus.bus.nats.connection import DirectClient, close_client, connect_to_any
from inferbus.caller import Caller
from inferbus.protocol import wire
from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.segments import Handle
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code
from inferbus.transfer.pool import Pool

ANSWER = Reply([Tensor("Y", "UINT8", (1,), b"y")], 1)


@pytest.fixture
async def connect(nats):
    buses = []

    async def connected():
        buses.append(bus := NatsBus(nats.url, Pool()))
        await bus.connect()
        return bus

    yield connected
    for bus in buses:
        await bus.close()


@pytest.fixture
async def deliveries(connect):
    await (await connect()).consume("m", 1, (queue := asyncio.Queue()).put_nowait)
    return queue


@pytest.fixture
async def raw(nats):
    yield (link := await nats_py.connect(nats.url))
    await link.close()


def ask(bus, **fields):
    return asyncio.ensure_future(Caller(bus).wait_for(Request("m", [], **fields)))


async def cancellation_of(delivery):
    delivery.on_cancel = (heard := asyncio.Event()).set
    await heard.wait()
    return delivery.cancelled


async def publish(raw, number, timeout_s):
    entry = wire.pack_request(number, Request("m", [], timeout_s=timeout_s), [])
    await raw.jetstream().publish(subjects.requests("m"), wire.pack_envelope("raw", [entry]))


async def test_the_work_of_a_caller_that_has_gone_is_dropped(deliveries, raw):
    await publish(raw, 1, timeout_s=3600)
    assert await cancellation_of(await deliveries.get())


async def test_a_worker_times_the_deadline_of_a_caller_that_does_not(deliveries, raw):
    inbox = await raw.subscribe(subjects.inbox("raw"))
    await publish(raw, 1, timeout_s=0.1)
    assert await cancellation_of(await deliveries.get())
    async for message in inbox.messages:
        if replies := [r for _, r in map(wire.read_reply, wire.unpack(message.data, wire.Envelope).entries) if r.final]:
            break
    assert replies[0].error.code is Code.DEADLINE_EXCEEDED


async def test_a_request_that_vanishes_from_its_queue_is_sent_again(connect, deliveries, raw):
    bus = await connect()
    first = ask(bus)
    blocking = await deliveries.get()
    second = ask(bus)
    while not await bus.backlog("m"):
        await asyncio.sleep(0.01)
    await raw.jetstream().purge_stream(subjects.stream("m"))
    blocking.respond(ANSWER)
    (again := await deliveries.get()).respond(ANSWER)
    assert (await first, await second, again.repeated) == (ANSWER, ANSWER, True)


@pytest.mark.parametrize("losses", [1, 2])
async def test_a_request_whose_output_is_lost_with_its_owner_runs_once_more(connect, deliveries, losses):
    call, lost = ask(await connect()), Reply([Tensor("Y", "UINT8", (9,), Handle("gone", b"key", 9))], 1)
    (await deliveries.get()).respond(lost)
    (again := await deliveries.get()).respond(lost if losses == 2 else ANSWER)
    reply = await call
    assert again.repeated
    assert reply == ANSWER if losses == 1 else reply.error.code is Code.UNAVAILABLE


async def test_a_worker_whose_queue_is_deleted_makes_it_again(connect, deliveries, raw):
    bus = await connect()
    for _ in range(2):
        call = ask(bus)
        (await deliveries.get()).respond(ANSWER)
        assert await call == ANSWER
        await raw.jetstream().delete_stream(subjects.stream("m"))


async def test_a_stream_is_cancelled_once_a_response_cannot_be_sent(nats, connect):
    await (worker := NatsBus(nats.url, Pool(2**18))).connect()
    await worker.consume("m", 1, (queue := asyncio.Queue()).put_nowait)
    call = ask(await connect(), streamed=True)
    (delivery := await queue.get()).respond(Reply([Tensor("Y", "UINT8", (2**19,), bytes(2**19))], final=False))
    error = (await call).error
    await worker.close()
    assert (error.code, delivery.cancelled) == (Code.UNAVAILABLE, True)


@pytest.mark.parametrize("ending", ["answered", "cancelled"])
async def test_a_workers_mapping_keeps_its_bytes_however_the_request_ends(nats, connect, deliveries, ending):
    await (bus := NatsBus(nats.url, pool := Pool())).connect()
    tensor = Tensor("X", "UINT8", (2**18,), pool.share(b"a" * 2**18, ""))
    call = asyncio.ensure_future(Caller(bus).wait_for(Request("m", [tensor])))
    delivery = await deliveries.get()
    (kept,) = await (await connect()).fetch(delivery.request.inputs)  # a worker on this host, which still runs it
    await (await connect()).fetch(delivery.request.inputs)  # and one that has finished
    delivery.respond(ANSWER) if ending == "answered" else call.cancel()
    await asyncio.wait([call])
    del tensor, call
    while pool.leased_bytes:
        gc.collect()
        await asyncio.sleep(0.02)
    pool.share(b"b" * 2**18, "")
    await bus.close()
    assert bytes(kept.view()) == b"a" * 2**18


async def test_a_subscription_that_is_given_up_loses_nothing_that_nats_sent_to_it(nats, raw):
    """As an ensemble's claim on a sequence is, between two requests. The worker is slow to write its UNSUB."""
    client, received = await connect_to_any([nats.url], "tests", DirectClient), []

    async def receive(message):
        received.append(message.data)

    subscription = await client.subscribe("claim", cb=receive)
    await client.flush()
    write, held = client._transport.writelines, []
    client._transport.writelines = held.extend
    draining = asyncio.create_task(subscription.drain())
    await asyncio.wait([draining], timeout=0.2)
    await raw.publish("claim", b"sent ahead")
    await raw.flush(), await raw.flush()
    client._transport.writelines = write
    write(held)
    await draining
    await close_client(client)
    assert received == [b"sent ahead"]

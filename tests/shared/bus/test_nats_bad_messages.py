"""A malformed message, published straight to NATS, harms nobody else."""

import asyncio

import msgpack
import pytest

from inferbus.bus.nats import NatsBus, subjects
from inferbus.caller import Caller
from inferbus.protocol import wire
from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.segments import Handle
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError
from inferbus.transfer.pool import Pool

QUEUE, ROLL_CALL = subjects.requests("m").encode(), subjects.roll_call("m").encode()


def answer(delivery):
    if delivery.request.id == "unforeseen":
        raise OverflowError
    delivery.respond(Reply([], 1))


@pytest.fixture
async def worker(nats):
    await (bus := NatsBus(nats.url, Pool())).connect()
    await bus.consume("m", 1, answer)
    yield bus
    await bus.close()


@pytest.fixture
async def caller(nats):
    await (bus := NatsBus(nats.url, Pool())).connect()
    yield Caller(bus)
    await bus.close()


@pytest.fixture
async def publish(nats):
    """Without a NATS client, which would refuse to send some of these."""
    reader, writer = await asyncio.open_connection("127.0.0.1", nats.port)
    writer.write(b'CONNECT {"verbose":false,"headers":true}\r\n')

    async def send(subject, payload=b"", reply=b"", headers=b""):
        sizes = len(headers), len(headers + payload)
        writer.write(b"HPUB %s %s %d %d\r\n%s\r\nPING\r\n" % (subject, reply, *sizes, headers + payload))
        await reader.readuntil(b"PONG\r\n")

    yield send
    writer.close()


async def is_undisturbed(worker, caller):
    replies = [await caller.wait_for(Request("m", [], timeout_s=4)) for _ in range(3)]
    return replies == [Reply([], 1)] * 3 and worker.link.generation == 1


@pytest.mark.parametrize("headers", [b"x", b"NATS/1.0", b"NATS/1.0 \xff\xff\xff\r\n\r\n", b"NATS/1.0 503 \xff\r\n\r\n"])
async def test_broken_headers_are_ignored(worker, caller, publish, headers):
    await publish(QUEUE, b"x", headers=headers)
    assert await is_undisturbed(worker, caller)


@pytest.mark.parametrize(
    "reply", [b"_INBOX." + b"\xff" * 2000, b"_INBOX..", b"_INBOX.>"], ids=["bytes", "empty", "wildcard"]
)
async def test_a_broken_reply_address_is_ignored(worker, caller, publish, reply):
    await publish(ROLL_CALL, reply=reply)
    assert await is_undisturbed(worker, caller)


async def test_an_answer_with_a_broken_reply_address_is_read(worker, caller, publish):
    await caller.bus.link.subscribe("ask", (questions := asyncio.Queue()).put_nowait)
    await caller.bus.link.flush()
    asking = asyncio.ensure_future(worker.link.request("ask", b"", 4))
    await publish((await questions.get()).reply.encode(), b"answer", reply=b"\xff")
    assert await asking == b"answer"
    assert await is_undisturbed(worker, caller)


async def test_a_link_whose_reader_has_ended_is_made_anew(worker):
    await worker.link.wait_until_connected()
    worker.link.on_connect.append((again := asyncio.Event()).set)
    worker.link._nats._reading_task.cancel()
    await asyncio.wait_for(again.wait(), 30)
    assert await worker.link.request("$JS.API.INFO", b"", 4)


async def test_a_stray_echo_does_not_cut_a_worker_off(worker, caller, publish):
    await publish(f"_INBOX.{worker.link.id}.echo".encode(), b"0")
    assert await is_undisturbed(worker, caller)


async def test_a_request_that_its_worker_trips_over_fails_alone(worker, caller):
    reply = await caller.wait_for(Request("m", [], id="unforeseen", timeout_s=4))
    assert reply.error.code is Code.INTERNAL
    assert await is_undisturbed(worker, caller)


def test_a_handle_too_long_to_measure_is_refused():
    entry = msgpack.packb([7, [["X", "UINT8", [1], ["owner", b"key", 2**63]]]])
    assert wire.read_request("m", entry)[1].code is Code.INVALID_ARGUMENT


async def test_the_neighbours_of_an_entry_with_no_number_are_served(caller, publish):
    await caller.bus.consume("m", 9, (deliveries := asyncio.Queue()).put_nowait)
    await publish(QUEUE, msgpack.packb([1, "raw", [[1, [], None, [], "a"], "oops", [2, [], None, [], "b"]]]))
    async with asyncio.timeout(4):
        assert [(await deliveries.get()).request.id for _ in range(2)] == ["a", "b"]


async def test_a_handle_that_only_announces_a_size_takes_no_room(nats):
    await (bus := NatsBus(nats.url, pool := Pool(2**20))).connect()
    handle = Handle("nobody", b"key", 2**20)
    fetching = asyncio.ensure_future(bus.fetch([Tensor("X", "UINT8", (2**20,), handle)]))
    await bus.backlog("m")
    await asyncio.sleep(0.1)
    leased_bytes = pool.leased_bytes
    with pytest.raises(InferError, match="was lost"):
        await fetching
    await bus.close()
    assert leased_bytes == 0

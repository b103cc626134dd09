"""The contract of `Bus`, held against both implementations."""

import asyncio
import time
from typing import NamedTuple

import pytest

from inferbus.bus.memory import MemoryBus
from inferbus.bus.nats import NatsBus
from inferbus.caller import Caller
from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.tensors import Tensor
from inferbus.protocol.traces import Purpose, Trace, Visit
from inferbus.system.errors import Code, InferError
from inferbus.transfer.pool import Pool


class Ends(NamedTuple):
    caller: Caller
    worker: object

    async def consume(self, model="m", window=100):
        deliveries = asyncio.Queue()
        return deliveries, await self.worker.consume(model, window, deliveries.put_nowait)

    def call(self, data=b"x", model="m", **fields):
        request = Request(model, [Tensor("X", "UINT8", (len(data),), data)], **fields)
        return asyncio.ensure_future(self.caller.wait_for(request))


@pytest.fixture(params=["memory", "nats"])
async def ends(request):
    if request.param == "memory":
        yield Ends(Caller(bus := MemoryBus()), bus)
        return
    url = request.getfixturevalue("nats").url
    buses = [NatsBus(url, Pool()), NatsBus(url, Pool())]
    for bus in buses:
        await bus.connect()
    yield Ends(Caller(buses[0]), buses[1])
    for bus in buses:
        await bus.close()


def echo(delivery):
    delivery.respond(Reply(delivery.request.inputs, 1))


async def error_of(call):
    try:
        return (await call).error
    except InferError as error:
        return error


async def until(ask, expected):
    while await ask() != expected:
        await asyncio.sleep(0.01)


async def test_a_request_arrives_whole_and_its_reply_comes_back(ends):
    deliveries, _ = await ends.consume()
    call = ends.call(b"abc", version=3, outputs=("Y",), id="one", parameters={"a": 1, "b": "c"}, timeout_s=50.0)
    delivery = await deliveries.get()
    assert delivery.request == Request(
        "m", [Tensor("X", "UINT8", (3,), b"abc")], 3, ("Y",), "one", {"a": 1, "b": "c"}, 50
    )
    echo(delivery)
    assert await call == Reply([Tensor("X", "UINT8", (3,), b"abc")], 1)


async def test_requests_are_delivered_in_order_and_each_gets_its_own_reply(ends):
    deliveries, _ = await ends.consume(window=300)
    sent = [b"%d" % number for number in range(300)]
    calls = list(map(ends.call, sent))
    taken = [await deliveries.get() for _ in sent]
    assert [delivery.request.inputs[0].data for delivery in taken] == sent
    for delivery in reversed(taken):
        echo(delivery)
    assert [(await call).outputs[0].data for call in calls] == sent


async def test_a_trace_too_large_for_a_message_does_not_cost_the_answer(ends):
    deliveries, _ = await ends.consume()
    call = ends.call(b"abc")
    delivery, visit = await deliveries.get(), Visit(Trace.begin(Purpose.FILE), "", "m", "x" * 2**21, {})
    delivery.respond(Reply(delivery.request.inputs, 1, visits=[visit]))
    assert (await call).outputs == [Tensor("X", "UINT8", (3,), b"abc")]


async def test_an_error_keeps_its_code_and_words(ends):
    deliveries, _ = await ends.consume()
    call = ends.call()
    (await deliveries.get()).respond(Reply.failure(InferError(Code.NOT_FOUND, "no such thing")))
    error = await error_of(call)
    assert (error.code, error.message) == (Code.NOT_FOUND, "no such thing")


async def test_a_model_that_nobody_has_served_is_not_found(ends):
    assert (await error_of(ends.call(model="nobody"))).code is Code.NOT_FOUND


@pytest.mark.parametrize("name", ["a.b", "a b", "*", ">", "a\r\nPUB x 0", "модель", "x" * 300])
async def test_any_name_has_a_queue_of_its_own(ends, name):
    others, _ = await ends.consume("a")
    deliveries, _ = await ends.consume(name)
    calls = [ends.call(b"other", "a"), ends.call(b"mine", name)]
    for queue, expected in ((others, b"other"), (deliveries, b"mine")):
        delivery = await queue.get()
        assert delivery.request.inputs[0].data == expected
        echo(delivery)
    await asyncio.gather(*calls)
    assert others.empty() and deliveries.empty()


async def test_what_exceeds_a_window_stays_in_the_queue_for_another_worker(ends):
    slow, _ = await ends.consume(window=2)
    calls = [ends.call() for _ in range(6)]
    await until(lambda: ends.worker.backlog("m"), 4)
    await ends.worker.consume("m", 2, echo)
    await asyncio.gather(*calls[2:])
    assert slow.qsize() == 2


async def test_a_delivery_tells_how_long_it_was_in_the_queue(ends):
    deliveries, _ = await ends.consume(window=1)
    began_ns, calls = time.monotonic_ns(), [ends.call(), ends.call()]
    await until(lambda: ends.worker.backlog("m"), 1)
    await asyncio.sleep(0.2)
    echo(await deliveries.get())
    echo(second := await deliveries.get())
    await asyncio.gather(*calls)
    assert 0.19e9 < second.queued_ns < time.monotonic_ns() - began_ns


async def test_a_workers_own_requests_go_to_the_queue_once_its_window_is_full(ends):
    deliveries, _ = await ends.consume(window=2)
    calls = [ends._replace(caller=Caller(ends.worker)).call() for _ in range(5)]
    await until(
        lambda: ends.worker.backlog("m"), 3 if isinstance(ends.worker, MemoryBus) else 1
    )  # less a standing pull
    await ends.caller.bus.consume("m", 2, echo)
    await calls[-1]
    while not deliveries.empty():
        echo(deliveries.get_nowait())
    assert [(await call).error for call in calls] == [None] * 5


async def test_a_cancelled_request_that_still_waits_is_never_delivered(ends):
    deliveries, _ = await ends.consume(window=1)
    first, unwanted, last = map(ends.call, (b"first", b"unwanted", b"last"))
    await until(lambda: ends.worker.backlog("m"), 2)
    unwanted.cancel()
    await until(lambda: ends.worker.backlog("m"), 1)
    for _ in range(2):
        echo(await deliveries.get())
    assert [(await call).outputs[0].data for call in (first, last)] == [b"first", b"last"]


async def test_a_worker_hears_when_a_deadline_passes(ends):
    deliveries, _ = await ends.consume()
    call, heard = ends.call(timeout_s=1.0), asyncio.Event()
    delivery = await deliveries.get()
    delivery.on_cancel = heard.set
    assert (await error_of(call)).code is Code.DEADLINE_EXCEEDED
    await heard.wait()
    assert delivery.cancelled


async def test_draining_waits_for_what_is_held(ends):
    deliveries, consumer = await ends.consume()
    call = ends.call()
    delivery = await deliveries.get()
    draining = asyncio.ensure_future(consumer.drain())
    await ends.worker.backlog("m")
    assert not draining.done()
    echo(delivery)
    await draining
    assert (await call).error is None


async def test_a_tensor_past_the_message_limit_goes_and_comes_back(ends):
    deliveries, _ = await ends.consume()
    data = bytes(range(256)) * 20_000
    call = ends.call(data)
    delivery = await deliveries.get()
    (tensor,) = await ends.worker.fetch(delivery.request.inputs)
    delivery.respond(Reply([Tensor("Y", "UINT8", tensor.shape, bytes(tensor.view())[::-1])]))
    assert bytes((await call).outputs[0].view()) == data[::-1]


async def test_background_requests_have_a_queue_and_a_window_of_their_own(ends):
    deliveries, _ = await ends.consume(window=2)
    calls = [ends.call(background=True) for _ in range(50)]
    await until(lambda: ends.worker.backlog("m"), 48)
    live = ends.call()
    taken = [await deliveries.get() for _ in range(3)]
    assert [delivery.request.background for delivery in taken] == [True, True, False]
    for delivery in taken:
        echo(delivery)
    for _ in range(48):
        echo(await deliveries.get())
    assert [(await call).error for call in (live, *calls)] == [None] * 51

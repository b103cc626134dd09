import asyncio
import os
import time
from types import SimpleNamespace

import pytest

from inferbus.protocol.messages import Reply
from inferbus.system.errors import InferError
from inferbus.transfer.offload import Offload
from inferbus_gateway.core.descriptions import parse_version
from inferbus_gateway.core.ordered_replies import OrderedReplies


@pytest.fixture
async def offload():
    yield (made := Offload())
    made.close()


async def test_a_conversion_gives_its_result_or_its_error_and_a_crash_fails_only_itself(offload):
    assert await offload.run("a", 1, bytes.upper, memoryview(bytearray(b"ab" * 200_000))) == b"AB" * 200_000
    with pytest.raises(InferError, match="the model version is 'x'"):
        await offload.run("a", 1, parse_version, "x")
    crash, after = (asyncio.create_task(offload.run("a", 1, *job)) for job in [(os._exit, 1), (abs, -2)])
    with pytest.raises(InferError, match="lack of memory"):
        await crash
    assert await after == 2


async def test_clients_take_turns(offload):
    times = await asyncio.gather(*(offload.run(client, 1, time.monotonic_ns) for client in "aaaab"))
    assert times[-1] < times[1]


async def test_a_small_conversion_does_not_wait_for_a_huge_one(offload):
    huge = asyncio.create_task(offload.run("a", 2**30, time.sleep, 600))
    await asyncio.sleep(0)
    assert await offload.run("a", 1, abs, -1) == 1
    huge.cancel()


async def test_replies_wait_in_order_behind_a_slow_one_and_hold_their_model_meanwhile():
    passed, holds, go, done = [], [], asyncio.Event(), asyncio.Event()

    async def slowly(reply):
        await go.wait()
        passed.append(reply.version)

    def hold(held):
        holds.append(held)
        done.clear() if held else done.set()

    sink = SimpleNamespace(
        is_quick=lambda it: it.version != 2, quickly=lambda it: passed.append(it.version), slowly=slowly
    )
    callbacks = []
    replies = OrderedReplies(sink, lambda on_reply: callbacks.append(on_reply) or SimpleNamespace(hold=hold))
    for version in (1, 2, 3):
        callbacks[0](Reply([], version, final=False))
    replies.hold(False)
    assert (passed, holds) == ([1], [True, True])
    go.set()
    await done.wait()
    assert passed == [1, 2, 3]

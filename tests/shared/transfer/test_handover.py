import asyncio
import os
import secrets

import psutil
import pytest

from inferbus.protocol.segments import Handle, Segment, Shared
from inferbus.transfer import handover
from inferbus.transfer.handover import HandoverClient, HandoverServer
from inferbus.transfer.pool import Pool


def handle_to(owner, key):
    return Handle(owner, key, len(key))


async def test_each_asker_gets_its_own_tensor_and_no_connection_outlives_the_owner():
    pool, owner, client = Pool(), secrets.token_hex(8), HandoverClient()
    held = {b"%d" % number: pool.share(b"%d" % number, "") for number in range(40)}
    descriptors = psutil.Process().num_fds()
    server = HandoverServer(owner, held.get)
    server.start()

    async def read(key):
        shared = await client.receive(handle_to(owner, key))
        return shared and bytes(shared.view())

    for _ in range(3):
        assert await asyncio.gather(*map(read, [b"unknown", *held])) == [None, *held]
    server.close()
    for _ in range(5):
        await asyncio.sleep(0)
    assert psutil.Process().num_fds() <= descriptors
    assert await read(b"1") is None


async def test_tensors_asked_for_in_turn_share_one_connection():
    pool, owner, client, asked = Pool(), secrets.token_hex(8), HandoverClient(), []
    (server := HandoverServer(owner, lambda key: asked.append(set(server._sockets)) or pool.share(key, ""))).start()
    for key in (b"a", b"b", b"c", b"d"):
        assert bytes((await client.receive(handle_to(owner, key))).view()) == key
        await asyncio.sleep(0)
    client.close()
    server.close()
    assert asked == asked[:1] * 4


@pytest.fixture
async def ends():
    """A way to map a block that its owner drops at once, and a queue that says whether each was released."""
    owner, client, outcomes = secrets.token_hex(8), HandoverClient(), asyncio.Queue()

    def find(key):
        os.write(fd := os.memfd_create("test"), key)
        return Shared(Segment.received(fd, outcomes.put_nowait), 0, len(key))

    (server := HandoverServer(owner, find)).start()
    yield lambda: client.receive(handle_to(owner, b"key")), outcomes
    client.close()
    server.close()


async def test_the_owner_hears_of_a_release_only_when_the_reader_lets_go(ends):
    receive, outcomes = ends
    kept = (await receive()).view()
    await receive()
    assert await outcomes.get() is True
    assert outcomes.empty()
    del kept
    assert await outcomes.get() is True


async def test_memory_that_a_reader_has_passed_on_is_not_released(ends):
    receive, outcomes = ends
    (await receive()).segment.export_fd()
    assert await outcomes.get() is False


async def test_memory_whose_reader_says_nothing_is_given_up(ends, monkeypatch):
    monkeypatch.setattr(handover, "RELEASE_WAIT_S", 0)
    receive, outcomes = ends
    kept = await receive()
    assert await outcomes.get() is False
    assert bytes(kept.view()) == b"key"


async def test_more_releases_than_one_question_holds_all_arrive(ends):
    receive, outcomes = ends
    count = len([await receive() for _ in range(handover.MAX_RELEASES + 5)])
    assert [await outcomes.get() for _ in range(count)] == [True] * count

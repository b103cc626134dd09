import asyncio
import secrets

import psutil

from inferbus.memory.handover import HandoverClient, HandoverServer
from inferbus.memory.pool import Pool
from inferbus.memory.segments import Handle, Lease


def handle_to(owner, key):
    handle = Handle(owner, key, len(key))
    handle.lease = Lease()
    return handle


async def test_each_asker_gets_its_own_tensor_and_no_connection_outlives_the_owner():
    pool, owner, client = Pool(), secrets.token_hex(8), HandoverClient()
    held = {b"%d" % number: pool.share(b"%d" % number) for number in range(40)}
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
    (server := HandoverServer(owner, lambda key: asked.append(set(server._sockets)) or pool.share(key))).start()
    for key in (b"a", b"b", b"c", b"d"):
        assert bytes((await client.receive(handle_to(owner, key))).view()) == key
        await asyncio.sleep(0)
    client.close()
    server.close()
    assert asked == asked[:1] * 4

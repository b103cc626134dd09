import asyncio
import os

import nats as nats_client
import pytest

from inferbus.bus.base import PIECE_BYTES
from inferbus.bus.nats.content import NatsContentStore
from inferbus.bus.nats.link import Link
from inferbus.system.errors import InferError
from kit.processes import Nats


@pytest.fixture
async def content(nats):
    yield (store := NatsContentStore(Link(nats.url)))
    await store.close()


async def test_a_transfer_goes_on_across_a_restart_of_nats(content, nats, tmp_path):
    async def send_and_receive():
        for piece in pieces:
            assert await content.get(await content.put(piece)) == piece
            begun.set()

    pieces, begun = [os.urandom(PIECE_BYTES) for _ in range(4)], asyncio.Event()
    moving = asyncio.create_task(send_and_receive())
    await begun.wait()
    nats.stop()
    with Nats(tmp_path, nats.port):
        await moving
        sent = content.sent_bytes
        assert await content.get(await content.put(pieces[0])) == pieces[0] and content.sent_bytes == sent


async def test_a_spoilt_piece_is_refused_and_can_be_sent_again(content, nats):
    digest = await content.put(b"weights")
    async with await nats_client.connect(nats.url) as client:
        bucket = await client.jetstream().object_store("inferbus_v1_models")
        assert (await bucket.get(digest)).data == b"weights"  # so the format is the object store's
        await bucket.put(digest, b"spoilt")
    with pytest.raises(InferError, match="does not match its digest"):
        await content.get(digest)
    assert await content.get(await content.put(b"weights")) == b"weights"


async def test_collecting_keeps_what_is_named_and_clears_a_broken_upload(content, nats):
    kept, dropped = await content.put(b"kept"), await content.put(b"dropped")
    await content.write_index("index")
    async with await nats_client.connect(nats.url) as client:
        await client.jetstream().publish("$O.inferbus_v1_models.C.unfinished", bytes(2**19))
        await content.keep_only({kept})
        assert (await client.jetstream().stream_info("OBJ_inferbus_v1_models")).state.bytes < 2**12
    assert (await content.get(kept), await content.has(dropped), await content.read_index()) == (
        b"kept",
        False,
        "index",
    )

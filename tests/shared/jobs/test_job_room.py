"""Jobs and the room on JetStream's disk: an owner's share of it, and getting it back once it is full."""

import json

import pytest

from inferbus.bus.nats import NatsBus
from inferbus.jobs import subjects, sweeper
from inferbus.jobs.records import Order
from inferbus.jobs.rows import pack_row
from inferbus.jobs.storage import JobStorage
from inferbus.jobs.store import JobStore
from inferbus.system.errors import Code, InferError
from inferbus.transfer.pool import Pool
from inferbus_cli.launch.local_brokers import find_program
from kit.jobs import answer, code_of, hands_of, submit, values_of
from kit.processes import Process, free_port

DISK_BYTES = 4 * 2**20
ROW = pack_row(bytes(100_000))


@pytest.fixture
async def store(tmp_path):
    address, disk = f"127.0.0.1:{free_port()}", {"store_dir": str(tmp_path), "max_file_store": DISK_BYTES}
    (config := tmp_path / "nats.conf").write_text(json.dumps({"listen": address, "jetstream": disk}))
    with Process([find_program("nats-server"), "--config", config], tmp_path / "nats.log") as server:
        server.wait_for_log("Server is ready")
        await (bus := NatsBus(f"nats://{address}", Pool())).connect()
        await bus.link.wait_until_connected()
        store = JobStore(JobStorage(bus.link), lambda: store.now)
        store.now = 0
        yield store
        await bus.close()


async def fill(store):
    """With a job that is still open, and then to the last byte."""
    job_id = (await store.open("a", "large", Order("other"), 10_000)).id
    with pytest.raises(InferError, match="disk is full") as raised:
        for first in range(DISK_BYTES):
            await store.add("a", job_id, first, [ROW], more=True)
    assert raised.value.code is Code.RESOURCE_EXHAUSTED
    for size in (10_000, 100, 1):
        with pytest.raises(InferError):
            for number in range(DISK_BYTES):
                await store.storage.put(subjects.data("filler", f"{size}-{number}"), bytes(size), None)
    return job_id


async def test_on_a_full_disk_results_can_be_read_and_cancelling_makes_room(store):
    job = await submit(store, "small")
    for hand in await hands_of(store):
        await answer(hand, 1)
    large = await fill(store)
    assert await values_of(store, job) == [1] * 20
    assert (await store.cancel("a", large)).state == "cancelled"
    await sweeper.sweep(store)
    assert (await submit(store, "next", rows=[ROW] * 20)).rows == 20


async def test_on_a_full_disk_jobs_still_expire(store):
    job = await submit(store, "old", rows=[ROW] * 10)
    for hand in await hands_of(store):
        await answer(hand, [0] * 25_000)
    await store.status("a", job.id)
    await fill(store)
    store.now = 200
    await sweeper.sweep_if_due(store)
    assert (await submit(store, "next", rows=[ROW] * 5)).rows == 5


async def test_cancelling_keeps_the_results_so_far_and_no_other_bytes(store):
    job = await submit(store, rows=[pack_row(0)] * 8 + [pack_row(bytes(700_000)), ROW, ROW, ROW])
    first, _, *later = await hands_of(store)
    await answer(first, 1)
    await answer(later[0], [0] * 25_000)  # out of order, so never readable
    await store.cancel("a", job.id)
    await sweeper.sweep(store)
    assert await values_of(store, job) == [1] * 8
    assert list(await store.storage.counts(subjects.DATA, ">")) == [subjects.data(job.id, 0)]


async def test_an_owner_is_refused_at_its_limit_until_it_has_room_again_and_others_are_not(store):
    store.quota.limit_bytes = 1_000_000
    first = await submit(store, "first", rows=[ROW] * 6)
    assert (await submit(store, "first", rows=[ROW] * 6)).id == first.id  # what it has costs nothing again
    assert await code_of(submit(store, "second", rows=[ROW] * 6)) is Code.RESOURCE_EXHAUSTED
    await submit(store, "second", "b", rows=[ROW] * 6)
    for hand in await hands_of(store):
        await answer(hand)  # small answers replace the rows
    await store.status("a", first.id)
    store.now += 2
    second = await submit(store, "second", rows=[ROW] * 6)
    await store.cancel("a", second.id)
    await submit(store, "third", rows=[ROW] * 6)


async def test_results_count_against_the_limit_until_they_expire(store):
    store.quota.limit_bytes = 1_000_000
    job = await submit(store, rows=[pack_row(0)] * 9)
    for hand in await hands_of(store):
        await answer(hand, [0] * 25_000)
    await store.status("a", job.id)
    store.now = 99
    with pytest.raises(InferError, match="--job-bytes-per-owner"):
        await submit(store, "next", rows=[ROW] * 2)
    store.now = 101
    await submit(store, "next", rows=[ROW] * 2)

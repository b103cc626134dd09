"""The store of jobs on a real NATS, with a test in the place of each worker, and a fake clock."""

import asyncio

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.bus.nats import NatsBus
from inferbus.jobs import queue, records, subjects
from inferbus.jobs.records import Order
from inferbus.jobs.rows import pack_row, unpack_row
from inferbus.jobs.sweeper import sweep
from inferbus.protocol.messages import Pin
from inferbus.system.errors import Code, InferError
from inferbus.transfer.pool import Pool
from inferbus_cli.launch.connect import serving_jobs
from inferbus_workers.jobs.claimed_part import ClaimedPart
from inferbus_workers.jobs.consumer import JobConsumer
from kit.jobs import ROWS, answer, code_of, hands_of, submit, values_of


@pytest.fixture
async def store(nats):
    await (bus := NatsBus(nats.url, Pool())).connect()
    await bus.link.wait_until_connected()
    async with serving_jobs(bus) as store:
        store.now, store.clock = 0, lambda: store.now
        yield store
    await bus.close()


async def test_of_two_workers_with_one_part_only_the_first_stores_its_answers(store):
    job = await submit(store, rows=ROWS[:3])
    (first,) = await hands_of(store)
    second = await ClaimedPart.of(store, "a", first.claim)
    await answer(first, 1)
    await answer(second, 2)
    assert (await values_of(store, job), (await store.status("a", job.id)).answered) == ([1, 1, 1], 3)


async def test_results_are_counted_in_order_whatever_order_they_come_in(store):
    job = await submit(store)
    first, *rest = await hands_of(store)
    for hand in rest:
        await answer(hand, 2)
    assert await values_of(store, job) == []
    await answer(first, 1)
    assert await values_of(store, job) == [1] * 8 + [2] * 12


async def test_producers_that_send_one_job_at_once_in_different_cuts_store_each_row_once(store):
    async def send(step):
        job_id = (await store.open("a", "k", Order("m"), 100)).id
        for first in range(0, 20, step):
            job = await store.add("a", job_id, first, ROWS[first : first + step], more=first + step < 20)
        return job.id, job.rows

    assert len(set(await asyncio.gather(*map(send, (3, 7, 20))))) == 1
    parts = {hand.claim.first: hand.content.rows for hand in await hands_of(store)}
    assert [row for first in sorted(parts) for row in parts[first]] == ROWS


async def test_an_owner_cannot_see_or_touch_anothers_job_and_has_keys_of_its_own(store):
    job = await submit(store)
    for call in (
        store.status("b", job.id),
        store.results("b", job.id, 0),
        store.cancel("b", job.id),
        store.add("b", job.id, 20, [], False),
    ):
        assert await code_of(call) is Code.NOT_FOUND
    other = await submit(store, owner="b", rows=ROWS[:1])
    assert [await store.page_of_jobs(owner, "") for owner in "ab"] == [([job], ""), ([other], "")]
    assert len(await hands_of(store, "b")) == 1  # and its rows wait behind nobody else's


async def test_waiting_rows_are_counted_by_model_with_no_worker(store):
    assert await queue.waiting_rows(store.storage) == {}
    jobs = [await submit(store), await submit(store, owner="b"), await submit(store, "other", model="модель.* 1")]
    assert await queue.waiting_rows(store.storage) == {"m": 40, "модель.* 1": 20}
    await store.cancel("a", jobs[0].id)
    assert await queue.waiting_rows(store.storage) == {"m": 20, "модель.* 1": 20}


async def test_a_job_expires_once_it_has_been_over_for_its_time_and_leaves_nothing(store):
    job, waiting = await submit(store), await submit(store, "waits", "b")
    store.now = 1000
    for hand in await hands_of(store):
        await answer(hand)
    assert (await store.status("a", job.id)).expires_at == 1100
    store.now = 1100
    assert await code_of(store.status("a", job.id)) is Code.NOT_FOUND
    await sweep(store)
    assert {name.split(".")[-2] for name in await store.storage.counts(subjects.DATA, ">")} == {waiting.id}
    assert len(await store.storage.counts(subjects.RECORDS, subjects.record("*", "*"))) == 1
    assert len(await hands_of(store, "b")) == 3
    assert (await submit(store, rows=ROWS[:1])).id != job.id


async def test_a_sweep_queues_again_the_parts_that_the_queue_has_lost(store):
    await submit(store)
    await store.storage.delete_each(subjects.WORK, subjects.everything_in(subjects.WORK))
    store.now = 60
    await sweep(store)
    assert [hand.claim.first for hand in await hands_of(store)] == [0, 8, 16]


async def test_a_worker_ends_a_second_message_for_its_part_but_never_the_only_one(store):
    job = await submit(store, rows=ROWS[:3])
    consumer = JobConsumer(None, store, None, "m", "a", None, None)
    await consumer._claimer.open()
    assert await consumer._take()
    await queue.enqueue(store.storage, "a", (await store.read("a", job.id))[0], 0, 3)
    assert await consumer._take() is None
    await store.storage.api(f"CONSUMER.DELETE.{subjects.WORK}.{consumer._claimer._name}")
    await queue.PartClaimer(store.storage, "m", "a").open()  # a new consumer counts deliveries from 1 again
    assert await consumer._take() is None
    await consumer._claimer.close()
    assert await queue.waiting_rows(store.storage) == {"m": 3}


async def test_answers_that_were_counted_and_then_lost_are_an_error_and_not_an_endless_search(store):
    job = await submit(store, rows=ROWS[:3])
    unanswered, _ = await store.parts.get(job.id, 0)
    await answer(*await hands_of(store))
    assert (await store.status("a", job.id)).answered == 3
    await store.storage.put(subjects.data(job.id, 0), unanswered, None)  # as after a loss of power
    assert await code_of(asyncio.wait_for(store.results("a", job.id, 0), 10)) is Code.INTERNAL


async def test_streams_are_not_made_with_one_copy_because_nats_was_slow_to_make_three(store, monkeypatch):
    async def lose_the_request(subject, payload, *rest, request=store.storage.link.request):
        if b"num_replicas" in payload:
            raise TimeoutError
        return await request(subject, payload, *rest)

    monkeypatch.setattr(store.storage.link, "request", lose_the_request)
    assert await code_of(submit(store)) is Code.UNAVAILABLE
    assert await store.storage.api(f"STREAM.INFO.{subjects.RECORDS}") is None


async def test_jobs_are_listed_in_pages_up_to_their_limit(store, monkeypatch):
    monkeypatch.setattr(records, "MAX_JOBS", 3)
    monkeypatch.setattr("inferbus.jobs.store.PAGE_JOBS", 2)
    ids = [(await submit(store, key, rows=[])).id for key in "xyz"]
    assert await code_of(submit(store)) is Code.RESOURCE_EXHAUSTED
    first, after = await store.page_of_jobs("a", "")
    second, end = await store.page_of_jobs("a", after)
    assert ([job.id for job in first + second], end) == (sorted(ids), "")


@pytest.mark.parametrize(
    ("action", "question"),
    [("open", b"\xc1"), ("open", [2, {}]), ("open", [1, {"model": "m"}]), ("add", [1, {"id": 1}]), ("undo", [1, {}])],
)
async def test_a_bad_question_is_answered_with_an_error(store, action, question):
    packed = question if isinstance(question, bytes) else msgspec.msgpack.encode(question)
    await store.storage.link.flush()
    response = await store.storage.link.request_while_connected(subjects.question("a", action), packed, 30)
    assert msgspec.msgpack.decode(response)[1][0] == Code.INVALID_ARGUMENT


@given(st.integers(0, 10**6), st.lists(st.sampled_from([b"", b"a", bytes(100_000), bytes(300_000)]), min_size=1))
def test_a_part_has_a_row_stays_within_its_bounds_and_crosses_no_boundary(first, rows):
    part = records.next_part(first, rows * 20, 0)
    assert len(part) == 1 or 0 < sum(map(len, part)) + 1 <= records.PART_BYTES + 1
    assert part and first // records.PART_ROWS == (first + len(part) - 1) // records.PART_ROWS


@given(st.binary() | st.builds(lambda data: pack_row(msgspec.msgpack.Ext(1, data)), st.binary()))
def test_any_bytes_are_a_row_or_an_error_of_that_row(packed):
    try:
        unpack_row(packed)
    except InferError as error:
        assert error.code is Code.INVALID_ARGUMENT


async def test_the_first_versions_offered_score_a_job_even_if_its_record_forgets_them(store):
    job, offers = await submit(store), [{"m": Pin(version, "files")} for version in (1, 2, 3)]
    first, second = await asyncio.gather(*(store.pin("a", job.id, offer) for offer in offers[:2]))
    record, revision = await store.read("a", job.id)
    record.pins = None  # as a process of release 0.1.0 rewrites it
    await store.storage.put(subjects.record("a", records.slot_of(job.id)), record, revision)
    assert first == second == await store.pin("a", job.id, offers[2])
    assert await store.pin("a", job.id, offers[2] | {"called": Pin(1, "x")}) == first | {"called": Pin(1, "x")}
    assert (await store.status("a", job.id)).runs == ("called",)
    assert (await store.status("a", job.id)).version == first["m"].version

"""Stands in for the producers and workers of a store of jobs."""

import pytest

from inferbus.jobs import queue
from inferbus.jobs.records import Order
from inferbus.jobs.rows import pack_row, unpack_answer
from inferbus.mapping.rows import RowResult
from inferbus.system.errors import InferError
from inferbus_workers.jobs.claimed_part import ClaimedPart
from kit.server import floats

ROWS = [pack_row(number) for number in range(20)]


async def submit(store, key="k", owner="a", model="m", rows=ROWS, more=False):
    return await store.add(owner, (await store.open(owner, key, Order(model), 100)).id, 0, rows, more)


async def hands_of(store, owner="a"):
    await (claimer := queue.PartClaimer(store.storage, "m", owner)).open()
    hands = []
    while claim := await claimer.take():
        hands += filter(None, [await ClaimedPart.of(store, owner, claim)])
    await claimer.close()
    return hands


async def answer(hand, value=0):
    for place, _ in hand.unanswered():
        await hand.note(place, RowResult(place, {"Y": floats(value)}))
    await hand.save()
    hand.claim.ack()
    await hand.store.storage.link.flush()


async def values_of(store, job, owner="a"):
    return [unpack_answer(0, each).outputs["Y"].item() for each in (await store.results(owner, job.id, 0))[1]]


async def code_of(call):
    with pytest.raises(InferError) as raised:
        await call
    return raised.value.code

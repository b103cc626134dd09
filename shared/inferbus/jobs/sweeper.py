"""Removes the jobs that have expired, and queues again the parts that a crash of NATS has left in no queue."""

import asyncio
import logging
import random

from inferbus.jobs import queue, subjects
from inferbus.jobs.records import Record
from inferbus.jobs.storage import NEW, FullError
from inferbus.jobs.store import JobStore
from inferbus.system.errors import InferError

log = logging.getLogger(__name__)

SWEEP_EVERY_S = 60


async def keep_sweeping(store: JobStore) -> None:
    """Every gateway and worker does this, and one of them sweeps each time."""
    while True:
        await asyncio.sleep(SWEEP_EVERY_S * random.uniform(0.25, 0.5))
        try:
            await sweep_if_due(store)
        except InferError as error:
            log.debug("cannot sweep the jobs now: %s", error)


async def sweep_if_due(store: JobStore) -> None:
    if await store.storage.api(f"STREAM.INFO.{subjects.RECORDS}") and await _takes_turn(store):
        await sweep(store)


async def sweep(store: JobStore) -> None:
    storage = store.storage
    queued = {each.job_id for each in await queue.waiting(storage)}
    began_at = store.clock()
    for subject in await storage.counts(subjects.RECORDS, subjects.record("*", "*")):
        owner = subject.split(".")[-2]
        try:
            if (found := await storage.get(subjects.RECORDS, subject, Record)) is None:
                continue
            record, revision = found
            if record.has_expired(store.clock()):
                await store.purge(owner, record)
                await storage.delete(subjects.RECORDS, revision)
            elif record.cancelled and (record.id in queued or await store.parts.get(record.id, record.answered)):
                await store.trim(owner, record)
            elif record.has_work and record.id not in queued and record.changed_at < began_at - SWEEP_EVERY_S / 4:
                await _queue_again(store, owner, await store.settle(owner, record.id))
        except InferError as error:
            if not storage.connected:
                raise
            log.warning("cannot sweep %s: %s", subject, error)


async def _takes_turn(store: JobStore) -> bool:
    swept_at, revision = await store.storage.get(subjects.RECORDS, subjects.SWEEP, float) or (0, NEW)
    due = abs(store.clock() - swept_at) >= SWEEP_EVERY_S
    try:
        return due and bool(await store.storage.put(subjects.SWEEP, store.clock(), revision))
    except FullError:  # only a sweep makes room, so then everyone sweeps
        return True


async def _queue_again(store: JobStore, owner: str, record: Record) -> None:
    first = record.answered
    while first < record.rows:
        if (found := await store.parts.get(record.id, first)) is None:
            log.error("job %s has lost its rows from number %d on; cancel it, and submit it again", record.id, first)
            return
        if not found[0].done:
            await queue.enqueue(store.storage, owner, record, first, found[0].count)
        first += found[0].count

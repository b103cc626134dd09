"""What can be done to a job. Every step may be cut short, repeated, or taken by two processes at once."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence

import msgspec

from inferbus.jobs import queue, records, subjects
from inferbus.jobs.parts import Parts
from inferbus.jobs.quota import Quota
from inferbus.jobs.records import Content, Job, Order, Part, Record
from inferbus.jobs.rows import unpack_answer
from inferbus.jobs.storage import NEW, FullError, JobStorage
from inferbus.protocol.messages import Pins
from inferbus.protocol.traces import Trace
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, invalid, quoted

TRIM_S = 1  # that a cancellation waits for; the rest goes on behind it
PAGE_JOBS = 200
PAGE_ROWS = 4096
PAGE_BYTES = 512 * 1024

_FIRST_PARTS = 64  # workers take a job's parts in order, so its earliest answers are among these
_THREAD_FROM_BYTES = 8 * 2**20


class JobStore:
    def __init__(self, storage: JobStorage, clock: Callable[[], float] = time.time, owner_bytes: int = 0) -> None:
        self.storage = storage
        self.parts = Parts(storage)
        self.clock = clock
        self.quota = Quota(owner_bytes, self._bytes_of, lambda: self.clock())

    async def watch(self, on_notice: Callable[[bytes], None], on_connect: Callable[[], None]) -> None:
        """A notice is the id of a cancelled job, or empty for new work. Some may be lost before `on_connect`."""
        await self.storage.watch(on_notice, on_connect)

    async def open(self, owner: str, key: str, order: Order, keep_s: float, trace: Trace | None = None) -> Record:
        """The job that has this key, made now if there is none."""
        new = records.new_record(owner, key, order, keep_s, self.clock())
        subject, new.trace = subjects.record(owner, records.slot_of(new.id)), trace
        while True:
            found = await self.storage.get(subjects.RECORDS, subject, Record)
            if found is None:
                await self._make_room(owner)
            elif found[0].has_expired(self.clock()):
                await self.purge(owner, found[0])
            elif msgspec.json.encode(found[0].order, order="sorted") == msgspec.json.encode(order, order="sorted"):
                return found[0]
            else:
                raise records.key_taken(key, "another model, version, outputs or parameters")
            if await self.storage.put(subject, new, found[1] if found else NEW):
                return new

    async def add(self, owner: str, job_id: str, first: int, rows: Sequence[bytes], more: bool) -> Job:
        """Store rows from number `first` on. Those that the job has already are passed over."""
        record, _ = await self.read(owner, job_id)
        end, stored, checksum = first + len(rows), record.rows, record.checksum
        await _check_addition(record, first, rows, more)
        await self.quota.spend(owner, sum(map(len, rows[stored - first :])))
        sizes: dict[int, int] = {}  # of the parts, by their first rows
        while stored < end:
            next_rows = records.next_part(stored, rows, stored - first)
            part = await self._add_part(owner, record, stored, next_rows, checksum)
            sizes[stored] = part.row_bytes
            stored, checksum = stored + part.count, part.checksum
        self.storage.notify(b"")
        while True:
            record, revision = await self.read(owner, job_id)
            _check_takes(record, end, more)
            if record.sealed or (record.rows >= stored and more):
                break
            if stored > record.rows:
                record.row_bytes += sum(size for row, size in sizes.items() if row >= record.rows)
                record.rows, record.checksum = stored, checksum
            if not more and record.rows != end:
                raise records.key_taken(record.key, f"{record.rows} rows, and these are only {end}")
            record.sealed = not more
            if await self._write(owner, record, revision):
                break
        return await self.status(owner, job_id)

    async def pin(self, owner: str, job_id: str, offered: Pins) -> Pins:
        """The versions that score a job: for each model, the first that any worker has offered.

        They have a subject of their own, since a process of release 0.1.0 drops them from a record that it rewrites.
        """
        while True:
            pins, stored_at = await self.storage.get(subjects.DATA, subjects.pins(job_id), Pins) or ({}, NEW)
            if offered.keys() <= pins.keys():
                break
            await self.storage.put(subjects.pins(job_id), offered | pins, stored_at)
        while True:
            record, revision = await self.read(owner, job_id)
            if pins.keys() <= (record.pins or {}).keys():
                return record.pins or pins
            record.pins = pins
            if await self._write(owner, record, revision):
                return pins

    async def has_unversioned_answers(self, job_id: str) -> bool:
        """Whether release 0.1.0 has scored some of it, which left no word of the versions."""
        first = 0
        for _ in range(_FIRST_PARTS):
            if (found := await self.parts.get(job_id, first)) is None:
                break
            part, first = found[0], first + found[0].count
            for stowed in (await self.parts.content_of(part)).answers if part.answered > part.failed else ():
                if (answer := unpack_answer(0, await self.storage.unstow(stowed))).error is None:
                    if answer.version is None:
                        return True
                    break
        return False

    async def status(self, owner: str, job_id: str) -> Job:
        return (await self.settle(owner, job_id)).as_job()

    async def page_of_jobs(self, owner: str, after: str) -> tuple[list[Job], str]:
        """Some of an owner's jobs, and what to ask after for the rest, if there may be any."""
        slots = [slot for slot in await self._slots_of(owner) if slot > after]
        found = await self._unexpired(owner, slots[:PAGE_JOBS])
        return [record.as_job() for record in found], slots[PAGE_JOBS - 1] if len(slots) > PAGE_JOBS else ""

    async def results(self, owner: str, job_id: str, start: int) -> tuple[Job, list[bytes]]:
        """A page of packed answers from row `start` on. It has one at least, if that row is answered."""
        record = await self.settle(owner, job_id)
        page: list[bytes] = []
        room = min(PAGE_BYTES, self.storage.max_message_bytes // 2)
        while (row := start + len(page)) < record.answered and len(page) < PAGE_ROWS:
            for stowed in await self.parts.answers_from(job_id, row):
                answer = await self.storage.unstow(stowed) if isinstance(stowed, bytes) or not page else None
                if answer is None or ((room := room - len(answer)) < 0 and page):
                    return record.as_job(), page
                page.append(answer)
        return record.as_job(), page

    async def cancel(self, owner: str, job_id: str) -> Job:
        """What has been answered stays readable. A job that is done stays so."""
        try:
            record = await self._mark_cancelled(owner, job_id)
        except FullError:  # this is how room is made, so it must work with none
            await self.parts.drop_from(job_id, (await self.settle(owner, job_id)).answered)
            record = await self._mark_cancelled(owner, job_id)
        if record.cancelled:
            self.quota.forget(owner)
            self.storage.notify(job_id.encode())
            await asyncio.wait([tasks.spawn(self.trim(owner, record))], timeout=TRIM_S)
        return record.as_job()

    async def settle(self, owner: str, job_id: str) -> Record:
        """Count the answers that follow those counted. It looks again after writing, so none is ever missed."""
        while True:
            record, revision = await self.read(owner, job_id)
            if not await self._count_answers(record, record.answered + PAGE_ROWS):
                return record
            try:
                await self._write(owner, record, revision)
            except InferError:  # results stay readable while nothing can be written
                await self._count_answers(record, record.rows)
                return record

    async def read(self, owner: str, job_id: str) -> tuple[Record, int]:
        found = await self.storage.get(subjects.RECORDS, subjects.record(owner, records.slot_of(job_id)), Record)
        if found is None or found[0].id != job_id or found[0].has_expired(self.clock()):
            raise records.no_such_job(job_id)
        return found

    async def dequeue(self, owner: str, record: Record) -> None:
        with contextlib.suppress(InferError):  # workers drop what is left, and so does a sweep
            await self.storage.delete_each(subjects.WORK, subjects.work(record.order.model, owner, record.id))

    async def trim(self, owner: str, record: Record) -> None:
        """Leave nothing of a cancelled job but its results."""
        await self.dequeue(owner, record)
        with contextlib.suppress(InferError):  # a sweep does it again
            await self.parts.drop_from(record.id, record.answered)

    async def purge(self, owner: str, record: Record) -> None:
        """All but its record, which goes last so that this can be done again."""
        await self.dequeue(owner, record)
        await self.storage.delete_each(subjects.DATA, subjects.data(record.id, "*"))

    async def _mark_cancelled(self, owner: str, job_id: str) -> Record:
        while True:
            settled = await self.settle(owner, job_id)
            if settled.as_job().state in ("done", "cancelled"):
                return settled
            record, revision = await self.read(owner, job_id)
            await self._count_answers(record, settled.answered)  # those that a full disk kept from being noted
            if record.as_job().state != "done":
                record.cancelled, record.row_bytes = True, 0
                if await self._write(owner, record, revision):
                    return record

    async def _count_answers(self, record: Record, until: int) -> bool:
        """Whether there were any."""
        counted = record.answered
        while record.has_work and record.answered < until:
            found = await self.parts.get(record.id, record.answered)
            if found is None or not found[0].done:
                break
            record.count_answers(found[0])
        return record.answered > counted

    async def _slots_of(self, owner: str) -> list[str]:
        names = await self.storage.counts(subjects.RECORDS, subjects.record(owner, "*"))
        return sorted(name.rpartition(".")[2] for name in names)

    async def _unexpired(self, owner: str, slots: Sequence[str]) -> list[Record]:
        reads = (self.storage.get(subjects.RECORDS, subjects.record(owner, slot), Record) for slot in slots)
        return [each[0] for each in await asyncio.gather(*reads) if each and not each[0].has_expired(self.clock())]

    async def _bytes_of(self, owner: str) -> int:
        slots, size = await self._slots_of(owner), 0
        for at in range(0, len(slots), PAGE_JOBS):
            page = await self._unexpired(owner, slots[at : at + PAGE_JOBS])
            size += sum(record.row_bytes + record.answer_bytes for record in page)
        return size

    async def _make_room(self, owner: str) -> None:
        await self.storage.ensure_streams()
        if len(await self._slots_of(owner)) >= records.MAX_JOBS:
            problem = f"this owner has {records.MAX_JOBS} jobs, which is the limit"
            raise InferError(Code.RESOURCE_EXHAUSTED, f"{problem}; let some expire, and put more rows in each")

    async def _add_part(self, owner: str, record: Record, first: int, rows: Sequence[bytes], checksum: int) -> Part:
        """An attempt that was cut short may have left a part here, of another length. That one stands."""
        part = Part(len(rows), await _checksum_of(rows, checksum), row_bytes=sum(map(len, rows)))
        if not await self.parts.put(record.id, first, part, Content([], list(rows)), NEW):
            if (found := await self.parts.get(record.id, first)) is None:
                raise InferError(Code.ABORTED, "the job was being changed by another process; retry")
            part, _ = found
            if part.count <= len(rows) and part.checksum != await _checksum_of(rows[: part.count], checksum):
                raise records.key_taken(record.key, "other rows")
        await queue.enqueue(self.storage, owner, record, first, part.count)
        return part

    async def _write(self, owner: str, record: Record, revision: int) -> int | None:
        record.changed_at = self.clock()
        return await self.storage.put(subjects.record(owner, records.slot_of(record.id)), record, revision)


def _check_takes(record: Record, end: int, more: bool) -> None:
    if record.cancelled:
        raise InferError(Code.CANCELLED, f"the job with key {quoted(record.key)} was cancelled; choose another key")
    if record.sealed and (end > record.rows or (end < record.rows and not more)):
        raise records.key_taken(record.key, f"{record.rows} rows in all, not {end}")


async def _checksum_of(rows: Sequence[bytes], before: int = 0) -> int:
    if sum(map(len, rows)) < _THREAD_FROM_BYTES:
        return records.checksum_of(rows, before)
    return await asyncio.to_thread(records.checksum_of, rows, before)


async def _check_addition(record: Record, first: int, rows: Sequence[bytes], more: bool) -> None:
    _check_takes(record, end := first + len(rows), more)
    if not 0 <= first <= record.rows:
        raise invalid(f"these rows begin at number {first}, but job {record.id} has {record.rows}; send those between")
    if not first and end >= record.rows and await _checksum_of(rows[: record.rows]) != record.checksum:
        raise records.key_taken(record.key, "other rows")
    for number, row in enumerate(rows, first):
        if len(row) > records.MAX_ROW_BYTES:
            raise invalid(f"row {number} has {len(row)} bytes; the limit is {records.MAX_ROW_BYTES}")

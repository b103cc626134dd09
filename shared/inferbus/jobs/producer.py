"""The client of `JobService`. Every question is safe to ask twice, so it is asked until it is answered."""

import asyncio
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import nats.errors
from msgspec import Raw

from inferbus.bus.nats import NatsBus
from inferbus.bus.nats.link import LINK_ERRORS
from inferbus.bus.nats.subjects import tensor_releases
from inferbus.bus.nats_users import tenant_of
from inferbus.jobs import questions, records, subjects
from inferbus.jobs.records import Job
from inferbus.jobs.rows import pack_row, unpack_answer
from inferbus.mapping.rows import RowResult
from inferbus.protocol import wire
from inferbus.protocol.segments import Handle
from inferbus.system.errors import Code, InferError, invalid

T = TypeVar("T")

PATIENCE_S = 60  # for NATS, or some gateway or worker, to come back
TIMEOUT_S = 8
SLOWEST_BYTES_A_S = 2 * 2**20
BLOCK_ROWS = 1024
BLOCK_BYTES = 256 * 1024
BLOCK_S = 1  # then a slow source's rows are sent, rather than kept for company

_PASSING = (Code.UNAVAILABLE, Code.ABORTED)


def blocks_of(rows: Iterable[object], opened: questions.Opened) -> Iterator[questions.Add]:
    """What is yet to be sent. The rows that the job has are read too, to be sure that they are the same."""
    job, packed = opened.job, map(pack_row, rows)
    if records.checksum_of(itertools.islice(packed, job.rows)) != opened.checksum:
        raise records.key_taken(job.key, "other rows")
    block, first, size, until = list[questions.Packed](), job.rows, 0, time.monotonic() + BLOCK_S
    for row in packed:
        size += len(row)
        if block and (size > BLOCK_BYTES or not (first + len(block)) % BLOCK_ROWS or time.monotonic() > until):
            yield questions.Add(job.id, first, block, more=True)
            block, first, size, until = [], first + len(block), len(row), time.monotonic() + BLOCK_S
        block.append(row)
    yield questions.Add(job.id, first, block, more=False)


class Producer:
    def __init__(self, bus: NatsBus, tenant: str | None = None) -> None:
        """The NATS user producer-NAME has the jobs of the tenant NAME."""
        self._bus = bus
        self._owner = subjects.owner_of(tenant_of(bus.link.user) if tenant is None else tenant)

    async def open(self, question: questions.Open) -> questions.Opened:
        return await self._ask("open", question, questions.Opened)

    async def add(self, block: questions.Add) -> Job:
        size, export = sum(map(len, block.rows)), None
        if size > self._bus.link.max_message_bytes // 2:
            tensors, export = self._bus.exporter.export_large(questions.as_tensors(block.rows))
            block = questions.Add(block.id, block.first, [tensor.data for tensor in tensors], block.more)
        try:
            return (await self._ask("add", block, questions.Status, TIMEOUT_S + size / SLOWEST_BYTES_A_S)).job
        finally:
            if export is not None:
                export.end()

    async def status(self, job_id: str) -> Job:
        return (await self._ask("status", questions.Named(job_id), questions.Status)).job

    async def cancel(self, job_id: str) -> Job:
        return (await self._ask("cancel", questions.Named(job_id), questions.Status)).job

    async def jobs(self) -> list[Job]:
        found, after = list[Job](), ""
        while True:
            page = await self._ask("list", questions.List(after), questions.Listing)
            found += page.jobs
            if not (after := page.after):
                return sorted(found, key=lambda job: job.created_at)

    async def results(self, job_id: str, start: int, wait: bool) -> list[RowResult]:
        """The next results. None means the end of the job or, without `wait`, of what has been answered."""
        pause_s, losses = 0.02, 0
        while True:
            page = await self._ask("results", questions.Read(job_id, start), questions.Results)
            if page.answers:
                try:
                    return list(map(unpack_answer, itertools.count(start), await self._fetched(page)))
                except InferError:  # the server that exported them has gone
                    if (losses := losses + 1) > 2:
                        raise
            elif not wait or page.job.state == "done":
                return []
            elif page.job.state == "cancelled":
                raise InferError(Code.CANCELLED, f"job {job_id} was cancelled after {page.job.answered} rows")
            await asyncio.sleep(pause_s := min(pause_s * 1.5, 1))

    async def _fetched(self, page: questions.Results) -> list[bytes]:
        answers = await questions.fetched(self._bus, page.answers)
        if page.loan:
            for exporter in {each.owner for each in page.answers if isinstance(each, Handle)}:
                self._bus.link.post(tensor_releases(exporter), wire.pack(wire.Release(page.loan)))
        return answers

    async def _ask(self, action: str, fields: object, kind: type[T], timeout_s: float = TIMEOUT_S) -> T:
        link, give_up_at, pause_s = self._bus.link, time.monotonic() + PATIENCE_S + timeout_s, 0.02
        try:
            question = wire.pack(questions.Question(wire.VERSION, Raw(wire.pack(fields))))
            if len(question) > link.max_message_bytes:
                raise ValueError(f"it exceeds {link.max_message_bytes} bytes")
        except (TypeError, ValueError, OverflowError) as problem:
            raise invalid(f"the question about the job cannot be sent: {problem}") from None
        while True:
            try:
                packed = await link.request_while_connected(subjects.question(self._owner, action), question, timeout_s)
                response = wire.unpack(packed, questions.Response)
                if response.error is None:
                    return wire.unpack(response.fields, kind)
                error = InferError(Code(response.error.code), response.error.message)
            except nats.errors.NoRespondersError:
                error = InferError(Code.UNAVAILABLE, "no gateway or worker is there to take jobs; start one")
            except LINK_ERRORS as lost:
                problem_text = f"no answer came on {subjects.question(self._owner, action)} ({lost})"
                error = InferError(Code.UNAVAILABLE, f"{problem_text}; check NATS, and that this user may ask there")
                timeout_s *= 1.5 if isinstance(lost, TimeoutError) else 1  # the answer may be a large one
            if error.code not in _PASSING or time.monotonic() > give_up_at:
                raise error
            await asyncio.sleep(pause_s := min(pause_s * 2, 0.5))

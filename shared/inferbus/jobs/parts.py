"""The parts of jobs in storage, with the pieces that hold what is too large for them."""

import msgspec

from inferbus.jobs import records, subjects
from inferbus.jobs.records import Content, Part
from inferbus.jobs.storage import FullError, JobStorage
from inferbus.system.errors import Code, InferError
from inferbus.transfer.packing import pack_in_steps

_decode_content = msgspec.msgpack.Decoder(Content).decode


class Parts:
    def __init__(self, storage: JobStorage) -> None:
        self._storage = storage

    async def get(self, job_id: str, first: int) -> tuple[Part, int] | None:
        return await self._storage.get(subjects.DATA, subjects.data(job_id, first), Part)

    async def content_of(self, part: Part) -> Content:
        return _decode_content(await self._storage.unstow(part.content))

    async def put(self, job_id: str, first: int, part: Part, content: Content, replacing: int) -> int | None:
        """The new revision, or None if another process was first."""
        packed = await pack_in_steps(content, sum(map(len, content.rows)))
        old, part.content = part.content, await self._storage.stow(job_id, packed)
        try:
            revision = await self._storage.put(subjects.data(job_id, first), part, replacing)
        except FullError:
            await self._storage.drop(part.content)
            part.content = old
            raise
        await self._storage.drop(old if revision else part.content)
        return revision

    async def answers_from(self, job_id: str, row: int) -> list[bytes | list[int]]:
        """Those of an answered row and of the rest of its part, as they were stowed."""
        first = row
        if (found := await self.get(job_id, first)) is None:
            first -= row % records.PART_ROWS
            while (found := await self.get(job_id, first)) and first + found[0].count <= row:
                first += found[0].count
        if found and (answers := (await self.content_of(found[0])).answers[row - first :]):
            return answers
        problem = f"the answer to row {row} of job {job_id} is no longer in JetStream's files"
        raise InferError(Code.INTERNAL, f"{problem}; submit the rows again with another key")

    async def drop_from(self, job_id: str, row: int) -> None:
        for subject in await self._storage.counts(subjects.DATA, subjects.data(job_id, "*")):
            first = subject.rpartition(".")[2]
            if first.isdecimal() and int(first) >= row and (found := await self.get(job_id, int(first))):
                part, revision = found
                answers = (await self.content_of(part)).answers if part.answered else []
                await self._storage.delete(subjects.DATA, revision)
                for stowed in (part.content, *answers):
                    await self._storage.drop(stowed)

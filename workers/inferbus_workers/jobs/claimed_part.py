"""A part of a job that this worker has claimed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from inferbus.jobs.queue import Claim
from inferbus.jobs.records import Content, Part, Record
from inferbus.jobs.rows import pack_answer
from inferbus.jobs.store import JobStore
from inferbus.mapping.rows import RowResult
from inferbus.system.errors import Code, InferError

INLINE_ANSWER_BYTES = 64 * 1024  # a larger one is stored at once, so that a part stays small


class _Answer(NamedTuple):
    stowed: bytes | list[int]
    size: int
    failed: bool


@dataclass(eq=False)
class ClaimedPart:
    store: JobStore
    owner: str
    claim: Claim
    job: Record  # as it was when the part was taken
    part: Part
    content: Content
    revision: int | None  # none once another worker has stored its own answers
    _early: dict[int, _Answer] = field(default_factory=dict)  # ahead of an unanswered row
    _unsaved: bool = False

    @classmethod
    async def of(cls, store: JobStore, owner: str, claim: Claim) -> Self | None:
        """None if there is nothing to do, and then the claim has been ended."""
        try:
            record, _ = await store.read(owner, claim.job_id)
            found = None if record.cancelled else await store.parts.get(claim.job_id, claim.first)
            if found and not found[0].done:
                part, revision = found
                return cls(store, owner, claim, record, part, await store.parts.content_of(part), revision)
            await store.settle(owner, claim.job_id)
        except InferError as error:
            if error.code is not Code.NOT_FOUND:
                raise
        claim.ack()
        return None

    def renew(self, claim: Claim) -> None:
        self.claim = claim

    def unanswered(self) -> Iterator[tuple[int, bytes]]:
        """The rows, by their places in the part."""
        rows = enumerate(self.content.rows, self.part.answered)
        return iter([(place, row) for place, row in rows if place not in self._early])

    async def note(self, place: int, result: RowResult) -> None:
        stowed = await self.store.storage.stow(self.claim.job_id, packed := pack_answer(result), INLINE_ANSWER_BYTES)
        self._early[place], part = _Answer(stowed, len(packed), result.error is not None), self.part
        while part.answered in self._early:
            answer, size, failed = self._early.pop(part.answered)
            part.answer_bytes += size
            self.content.answers.append(answer)
            del self.content.rows[0]
            part.answered, part.failed, part.tries, self._unsaved = part.answered + 1, part.failed + failed, 0, True

    async def count_try(self) -> None:
        self.part.tries, self._unsaved = self.part.tries + 1, True
        await self.save()

    def take_back_try(self) -> None:
        self.part.tries, self._unsaved = self.part.tries - 1, True

    async def save(self) -> None:
        if self._unsaved and self.revision is not None:
            job_id, first, *_ = self.claim
            self.revision = await self.store.parts.put(job_id, first, self.part, self.content, self.revision)
        self._unsaved = False

"""Works through the parts of one model and owner, until none is left."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable

from inferbus.caller import Caller
from inferbus.description import Description, describe, describe_all, describe_called, pins_of
from inferbus.jobs.queue import PartClaimer
from inferbus.jobs.records import Record
from inferbus.jobs.rows import is_quick_to_read, unpack_row
from inferbus.jobs.store import JobStore
from inferbus.jobs.subjects import owner_of, tenant_of
from inferbus.mapping.mapper import Block, Mapper
from inferbus.mapping.options import MapOptions
from inferbus.mapping.rows import Row, RowResult, encode_row
from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import TENANT, Pins
from inferbus.protocol.pins import MIXED, ReplacedError, extended, model_in, refusal
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus.transfer.offload import Offload
from inferbus_workers.jobs.claimed_part import ClaimedPart

SUSPECT_AFTER = 3  # deliveries of a part. Its rows then run one at a time, each noted on disk before it starts
MAX_TRIES = 3
BLOCK_ROWS = 256  # encoded in one turn of the loop, which live requests share
BLOCK_BYTES = 4 * 2**20
BLOCK_S = 0.02
TIMEOUT_S = 3600

_LOST = InferError(Code.INTERNAL, f"{MAX_TRIES} workers began this row and were lost before answering; see their logs")


class JobConsumer:
    def __init__(
        self,
        caller: Caller,
        store: JobStore,
        offload: Offload,
        model: str,
        owner: str,
        serves: Callable[[str], bool],
        anyone_has: Callable[[Pins], bool],
    ) -> None:
        self.interrupted = self._winding_down = False
        self._caller = caller
        self._store = store
        self._offload = offload
        self._model = model
        self._owner = owner
        self._serves = serves
        self._anyone_has = anyone_has
        self._claimer = PartClaimer(store.storage, model, owner)
        self._claimed: dict[tuple[str, int], ClaimedPart] = {}
        self._next: ClaimedPart | None = None
        self._mapper: Mapper | None = None
        self._replaced: dict[str, InferError] = {}  # by job

    def holds(self, job_id: str) -> bool:
        return any(held == job_id for held, _ in self._claimed)

    async def check_jobs(self) -> None:
        """The notice of a cancellation may be lost, or come while a part is being taken. Raises `InferError`."""
        for job_id in {job_id for job_id, _ in self._claimed}:
            if (await self._store.read(self._owner, job_id))[0].cancelled and self.holds(job_id):
                self.interrupt()

    def show_progress(self) -> None:
        for claimed in self._claimed.values():
            claimed.claim.show_progress()

    def wind_down(self) -> None:
        """Finish the parts that it has, and take no more."""
        self._winding_down = True

    def interrupt(self) -> None:
        self.interrupted = self._winding_down = True
        if self._mapper is not None:
            self._mapper.stop()

    async def run(self) -> None:
        """Raises `InferError` if the rows must wait for something else."""
        try:
            await self._claimer.open()
            while not self.interrupted and (claimed := self._next or await self._take()):
                self._next = None
                await self._begin(claimed)
        finally:
            for claimed in list(self._claimed.values()):
                with contextlib.suppress(InferError):
                    await claimed.save()
                claimed.claim.give_back()
            self._claimed.clear()
            await self._claimer.close()

    async def _take(self) -> ClaimedPart | None:
        while not self._winding_down and (claim := await self._claimer.take()):
            if held := self._claimed.get(claim[:2]):  # queued twice, or offered again by a NATS that has restarted
                if claim.duplicates(held.claim):
                    claim.ack()
                else:
                    held.renew(claim)
            elif claimed := await ClaimedPart.of(self._store, self._owner, claim):
                self._claimed[claim[:2]] = claimed
                return claimed
        return None

    async def _begin(self, claimed: ClaimedPart) -> None:
        try:
            if known := self._replaced.get(claimed.job.id):
                await self._fail(claimed, known)
            else:
                await self._score(claimed)
        except ReplacedError as refusal:
            if claimed.job.pins and self._anyone_has(claimed.job.pins):
                raise InferError(Code.UNAVAILABLE, "the workers that have their version are busy") from None
            error = InferError(refusal.code, f"{refusal}; submit the rows again to score them with the new one")
            for held in list(self._claimed.values()):
                if held is not self._next:
                    self._replaced[held.job.id] = error
                    await self._fail(held, error)

    async def _score(self, claimed: ClaimedPart) -> None:
        try:
            mapper = self._mapper = await self._open(claimed.job)
        except InferError as error:
            is_named = claimed.job.order.version is not None and not isinstance(error, ReplacedError)
            lacks_version = error.code is Code.NOT_FOUND and is_named and self._serves(self._model)
            if not (lacks_version or error.code is Code.INVALID_ARGUMENT):
                raise
            await self._fail(claimed, error)  # no row of this job can run
            return
        try:
            if not self.interrupted:
                await (self._run_one_by_one if _is_suspect(claimed) else self._run_alike)(mapper, claimed)
        finally:
            mapper.stop()

    async def _pins_of(self, job: Record) -> Pins:
        if job.pins is None:
            job.pins = await self._store.pin(self._owner, job.id, {}) or None
        if job.pins is None:
            model = await describe(self._caller, self._model, job.order.version, TIMEOUT_S)
            models = await describe_all(self._caller, model, TIMEOUT_S)
            if doubtful := await self._changed_under(job, models):
                raise ReplacedError(refusal(model_in(doubtful[0])[0], MIXED))
            job.pins = await self._store.pin(self._owner, job.id, pins_of(models))
        return job.pins

    async def _pin_called(self, job: Record, pins: Pins) -> None:
        """Before any answer is noted. Raises `InferError` if other rows of the job have called other versions."""
        if new := pins.keys() - (job.pins or {}).keys():
            doubtful = await self._changed_under(job, await describe_called(self._caller, new, TIMEOUT_S))
            job.pins = await self._store.pin(self._owner, job.id, pins | dict.fromkeys(doubtful, MIXED))
        extended(job.pins or {}, pins)

    async def _changed_under(self, job: Record, models: dict[str, Description]) -> list[str]:
        """Rows that release 0.1.0 scored are known to be from these models only if those are older than the job."""
        newer = [key for key, model in models.items() if model.changed_at > job.created_at]
        return newer if newer and await self._store.has_unversioned_answers(job.id) else []

    async def _open(self, job: Record) -> Mapper:
        order, parameters = job.order, job.order.parameters or {}
        # A gateway stores the tenant's whole name, which may be too long for a subject.
        if owner_of(tenant_in(parameters)) != self._owner:
            parameters = parameters | {TENANT: tenant_of(self._owner)}
        options = MapOptions(
            ordered=False,
            outputs=order.outputs,
            version=order.version,
            parameters=parameters,
            timeout_s=TIMEOUT_S,
            trace=job.trace,
        )
        mapper = await Mapper.open(self._caller, self._model, options, await self._pins_of(job))
        if mapper.model.at_most_once:
            raise invalid(f"model {quoted(self._model)} must not run a row twice, as a job may; use `inferbus batch`")
        return mapper

    async def _run_alike(self, mapper: Mapper, first: ClaimedPart) -> None:
        """This part and those that follow that are sent alike, taken as the mapper has room for them."""
        unsent = deque((first, *row) for row in first.unanswered())
        sent: dict[int, tuple[ClaimedPart, int]] = {}
        block, indexes, ended = Block(), itertools.count(), False
        first_pins = mapper.pins
        while sent or not ended:
            results, room = await mapper.exchange(block, ended)
            if mapper.pins is not first_pins:
                for claimed_part in {sent[result.index][0] for result in results}:
                    await self._pin_called(claimed_part.job, mapper.pins)
            for result in results:
                await self._note(*sent.pop(result.index), result)
            if room and not (unsent or ended):
                claimed = await self._take()
                if claimed and not _is_suspect(claimed) and await self._is_like(claimed.job, first.job, mapper.pins):
                    unsent.extend((claimed, *row) for row in claimed.unanswered())
                else:
                    self._next, ended = claimed, True
            block, size, until = [], 0, time.monotonic() + BLOCK_S
            while unsent and len(block) < min(room, BLOCK_ROWS) and size < BLOCK_BYTES:
                claimed, place, packed = unsent.popleft()
                sent[index := next(indexes)], size = (claimed, place), size + len(packed)
                block.append(await self._encode(mapper.model, index, packed))
                if time.monotonic() > until:
                    await asyncio.sleep(0)
                    break

    async def _encode(self, model: Description, index: int, packed: bytes) -> Row | RowResult:
        if is_quick_to_read(packed):
            return _encoded(model, index, packed)
        return await self._offload.run(self._owner, len(packed), _encoded, model, index, packed)

    async def _is_like(self, job: Record, first: Record, pins: Pins) -> bool:
        try:
            return (job.order, job.trace) == (first.order, first.trace) and await self._pins_of(job) == pins
        except InferError:  # it comes up again when the part begins by itself
            return False

    async def _run_one_by_one(self, mapper: Mapper, claimed: ClaimedPart) -> None:
        for place, packed in claimed.unanswered():
            results = [RowResult(place, {}, _LOST)]
            if claimed.part.tries < MAX_TRIES:
                try:
                    await claimed.count_try()
                    if claimed.revision is None:
                        self._release(claimed, finished=False)
                        return
                    results = await _result_of(mapper, await self._encode(mapper.model, place, packed))
                    await self._pin_called(claimed.job, mapper.pins)
                except InferError:  # a shutdown, an unload or a full disk: this worker is not lost
                    claimed.take_back_try()
                    raise
            await self._note(claimed, place, results[0])

    async def _fail(self, claimed: ClaimedPart, error: InferError) -> None:
        for place, _ in claimed.unanswered():
            await self._note(claimed, place, RowResult(place, {}, error))

    async def _note(self, claimed: ClaimedPart, place: int, result: RowResult) -> None:
        await claimed.note(place, result)
        if claimed.part.done:
            await claimed.save()
            if claimed.revision is not None:
                with contextlib.suppress(InferError):  # whoever next asks after the job does it
                    await self._store.settle(self._owner, claimed.claim.job_id)
            # If another worker was first, it may have stored only some of the answers.
            self._release(claimed, finished=claimed.revision is not None)

    def _release(self, claimed: ClaimedPart, finished: bool) -> None:
        del self._claimed[claimed.claim[:2]]
        if finished:
            claimed.claim.ack()
        else:
            claimed.claim.give_back()


def _is_suspect(claimed: ClaimedPart) -> bool:
    return claimed.claim.deliveries > SUSPECT_AFTER or bool(claimed.part.tries)


def _encoded(model: Description, index: int, packed: bytes) -> Row | RowResult:
    try:
        return encode_row(model, index, unpack_row(packed))
    except InferError as error:
        return RowResult(index, {}, error.with_traceback(None))
    except (ValueError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        return RowResult(index, {}, invalid(f"the row does not fit model {quoted(model.name)}: {error!r}"))


async def _result_of(mapper: Mapper, row: Row | RowResult) -> list[RowResult]:
    results, _ = await mapper.exchange([row], ended=True)
    return results

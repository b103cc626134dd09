"""The queue that tells workers which parts wait. It has a consumer for each model and owner, so owners take turns."""

import asyncio
import hashlib
import logging
from collections import Counter
from typing import NamedTuple

from nats.aio.msg import Msg

from inferbus.bus.nats import jetstream
from inferbus.bus.nats.link import Link
from inferbus.bus.nats.subjects import model_token, private
from inferbus.jobs import subjects
from inferbus.jobs.records import Record
from inferbus.jobs.storage import JobStorage, unpack_stored
from inferbus.system.errors import InferError

log = logging.getLogger(__name__)

_GIVE_BACK = b"-NAK"
_NS_PER_S = 10**9
_UNUSED_S = 600  # after which NATS removes a consumer


class Waiting(NamedTuple):
    model: str  # as `queued_name` gives it
    owner: str
    job_id: str
    rows: int


class Claim(NamedTuple):
    """A worker's hold on a part. It lasts for as long as the worker shows progress."""

    job_id: str
    first: int
    deliveries: int
    stored_ns: int  # tells its message from any other for the same part
    ack_subject: str
    generation: int
    link: Link

    def duplicates(self, held: "Claim") -> bool:
        """Whether this is a second message for the part, rather than the held one offered again."""
        return self.generation == held.generation and self.stored_ns != held.stored_ns

    def ack(self) -> None:
        self._tell(jetstream.ACK)

    def give_back(self) -> None:
        self._tell(_GIVE_BACK)

    def show_progress(self) -> None:
        self._tell(jetstream.IN_PROGRESS)

    def _tell(self, verdict: bytes) -> None:
        if self.generation == self.link.generation:  # otherwise it is offered again anyway
            self.link.post(self.ack_subject, verdict)


def queued_name(model: str) -> str:
    """A name too long for a subject is known by its hash."""
    return subjects.tenant_of(model_token(model))


async def enqueue(storage: JobStorage, owner: str, record: Record, first: int, rows: int) -> None:
    await storage.put(subjects.work(record.order.model, owner, record.id, rows), (record.id, first), None)


async def waiting(storage: JobStorage) -> list[Waiting]:
    """Parts count until their answers are stored."""
    found = []
    for subject, parts in (await storage.counts(subjects.WORK, subjects.everything_in(subjects.WORK))).items():
        words = subject.split(".")[4:]
        if len(words) == 4 and words[3].isdecimal():
            found.append(Waiting(subjects.tenant_of(words[0]), words[1], words[2], parts * int(words[3])))
    return found


async def waiting_rows(storage: JobStorage) -> dict[str, int]:
    """The unanswered rows of all jobs, by model, in one question to NATS and with no worker. Raises `InferError`."""
    rows = Counter[str]()
    for each in await waiting(storage):
        rows[each.model] += each.rows
    return dict(rows)


class PartClaimer:
    """Takes the parts of one model and owner, one at a time."""

    def __init__(self, storage: JobStorage, model: str, owner: str) -> None:
        self._storage = storage
        self._filter = subjects.work(model, owner)
        self._name = hashlib.sha256(f"{model_token(model)}.{owner}".encode()).hexdigest()[:32]
        self._inbox = private(storage.link.id, "part")
        self._arrivals = asyncio.Queue[tuple[Msg, int]]()

    async def open(self) -> None:
        link, consumer = self._storage.link, f"{subjects.WORK}.{self._name}"
        await link.subscribe(self._inbox, lambda message: self._arrivals.put_nowait((message, link.generation)))
        found = await self._storage.api(f"CONSUMER.INFO.{consumer}")
        if found and not (found["num_pending"] or found["num_ack_pending"]):
            # Parts wait, yet it knows of none. A new one starts from the stream's first message.
            await self._storage.api(f"CONSUMER.DELETE.{consumer}")
            found = None
        if found is None:
            config = {
                "durable_name": self._name,
                "filter_subject": self._filter,
                "ack_policy": "explicit",
                "ack_wait": jetstream.ACK_WAIT_S * _NS_PER_S,
                "max_ack_pending": -1,
                "inactive_threshold": _UNUSED_S * _NS_PER_S,
                # The stream holds just what is unanswered. A position on disk could, after a crash, be ahead of it.
                "mem_storage": True,
            }
            body = {"stream_name": subjects.WORK, "config": config}
            await self._storage.api(f"CONSUMER.DURABLE.CREATE.{consumer}", body)

    async def close(self) -> None:
        await self._storage.link.unsubscribe(self._inbox)

    async def take(self) -> Claim | None:
        link, pull = self._storage.link, f"$JS.API.CONSUMER.MSG.NEXT.{subjects.WORK}.{self._name}"
        link.post(pull, jetstream.sweep_request(1), self._inbox)
        try:
            async with asyncio.timeout(jetstream.API_TIMEOUT_S):
                message, generation = await self._arrivals.get()
        except TimeoutError:
            return None
        if not message.reply:
            return None
        try:
            job_id, first = unpack_stored(message.data, tuple[str, int])
        except InferError as error:  # a sweep queues again whatever it stood for
            log.warning("dropped a message from the queue of jobs: %s", error)
            link.post(message.reply, jetstream.ACK)
            return None
        return Claim(job_id, first, *jetstream.read_ack_subject(message.reply), message.reply, generation, link)

"""Answers producers' questions about jobs. Every gateway and worker does, and NATS gives each question to one.

Producers thus need no access to JetStream, which could not keep them to their own jobs.
"""

import logging
from collections import Counter

from msgspec import Raw
from nats.aio.msg import Msg

from inferbus.bus.base import Bus
from inferbus.bus.nats import producers
from inferbus.bus.nats.exporter import TensorExporter
from inferbus.bus.nats.link import Link
from inferbus.bus.nats.subjects import is_private
from inferbus.jobs import questions, subjects
from inferbus.jobs.records import MAX_ROW_BYTES, Order
from inferbus.jobs.store import JobStore
from inferbus.jobs.sweeper import keep_sweeping
from inferbus.protocol import wire
from inferbus.protocol.segments import Handle
from inferbus.protocol.traces import Trace
from inferbus.registry import audit
from inferbus.registry.base import Registry
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, invalid, quoted

log = logging.getLogger(__name__)

MAX_QUESTIONS = 32  # of one owner, at a time
MAX_OWNERS = 256  # likewise
EXPORT_S = 60

_SUBJECT = subjects.question("*", "*")
_GROUP = "desks"  # the same in every release, or a fleet of two would answer each question twice


class JobService:
    """While it is entered, it answers questions and takes its turn at sweeping."""

    def __init__(
        self, store: JobStore, bus: Bus, link: Link, exporter: TensorExporter, registry: Registry | None
    ) -> None:
        self._link = link
        self._exporter = exporter
        self._registry = registry
        self._bus = bus
        self._store = store
        self._asking = Counter[str]()

    async def __aenter__(self) -> None:
        await producers.answer_all(self._link, _SUBJECT, self._receive, group=_GROUP)
        self._sweeper = tasks.spawn(keep_sweeping(self._store))

    async def __aexit__(self, *_: object) -> None:
        await tasks.end_loops(self._sweeper)
        await producers.stop_answering(self._link, _SUBJECT)
        await tasks.poll_until(lambda: not self._asking, 1)  # a producer asks again

    def _receive(self, message: Msg) -> None:
        owner, action = message.subject.split(".")[-2:]
        if not (is_private(message.reply) and subjects.is_owner(owner)):
            return
        if self._asking[owner] < MAX_QUESTIONS and len(self._asking) < MAX_OWNERS:
            self._asking[owner] += 1
            tasks.spawn(self._respond(owner, action, message))
        else:
            self._send(message, InferError(Code.UNAVAILABLE, "too many questions about jobs at once; retry"))

    async def _respond(self, owner: str, action: str, message: Msg) -> None:
        try:
            question = wire.unpack(message.data, questions.Question)
            if question.version != wire.VERSION:
                raise invalid(f"the question is in wire format {question.version}; this server reads {wire.VERSION}")
            self._send(message, await self._answer(owner, action, question.fields))
        except wire.MalformedError as error:
            self._send(message, invalid(f"malformed question: {error}; expected [1, {{FIELDS}}]"))
        except InferError as error:
            self._send(message, error)
        except Exception as error:
            log.exception("answering a question about a job failed")
            self._send(
                message, InferError(Code.INTERNAL, f"the server failed with {type(error).__name__}; see its log")
            )
        finally:
            self._asking -= Counter([owner])

    def _send(self, message: Msg, outcome: object) -> None:
        failure = wire.Failure(outcome.code, outcome.message) if isinstance(outcome, InferError) else None
        response = questions.Response(wire.VERSION, failure, Raw(wire.pack(None if failure else outcome)))
        self._link.post(message.reply, wire.pack(response))

    async def _answer(self, owner: str, action: str, fields: Raw) -> object:
        match action:
            case "open":
                new = wire.unpack(fields, questions.Open)
                order = Order(new.model, new.version, new.outputs, new.parameters or None)
                trace = Trace.read(new.traceparent, new.tracestate)
                record = await self._store.open(owner, new.key, order, new.keep_secs, trace)
                return questions.Opened(record.as_job(), record.checksum)
            case "add":
                return await self._add(owner, wire.unpack(fields, questions.Add))
            case "results":
                return await self._results(owner, wire.unpack(fields, questions.Read))
            case "status":
                return questions.Status(await self._store.status(owner, wire.unpack(fields, questions.Named).id))
            case "cancel":
                job_id, actor = wire.unpack(fields, questions.Named).id, audit.Actor(subjects.tenant_of(owner), "NATS")
                async with audit.recording(self._registry, actor, "job.cancel", job_id):
                    return questions.Status(await self._store.cancel(owner, job_id))
            case "list":
                after = wire.unpack(fields, questions.List).after
                return questions.Listing(*await self._store.page_of_jobs(owner, after))
        raise invalid(f"the subject ends in {quoted(action)}; expected open, add, status, results, cancel or list")

    async def _add(self, owner: str, asked: questions.Add) -> questions.Status:
        if (size := sum(len(row) for row in asked.rows if isinstance(row, Handle))) > MAX_ROW_BYTES:
            raise invalid(f"the rows' handles have {size} bytes; the limit for one message is {MAX_ROW_BYTES}")
        rows = await questions.fetched(self._bus, asked.rows)
        return questions.Status(await self._store.add(owner, asked.id, asked.first, rows, asked.more))

    async def _results(self, owner: str, asked: questions.Read) -> questions.Results:
        job, answers = await self._store.results(owner, asked.id, asked.start)
        if sum(map(len, answers)) <= self._link.max_message_bytes // 2:
            return questions.Results(job, list(answers))
        tensors, export = self._exporter.export_large(questions.as_tensors(answers), EXPORT_S)
        return questions.Results(job, [tensor.data for tensor in tensors], export.key if export else None)

"""The HTTP routes of jobs. Each reads its body before it waits, and gives what to send as JSON."""

import json
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta, Struct

from inferbus.jobs.records import DEFAULT_KEEP_S, MAX_ORDER_BYTES, Job, Order, State, no_such_job
from inferbus.jobs.rows import JsonResult, pack_row, result_as_json, row_from_json, unpack_answer
from inferbus.protocol.messages import checked_parameters
from inferbus.protocol.tensors import Buffer
from inferbus.protocol.traces import Trace
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus_gateway.access.identity import ANYONE, Permission, Role
from inferbus_gateway.core.context import QUICK_BYTES
from inferbus_gateway.core.descriptions import parse_version
from inferbus_gateway.core.service import Service
from inferbus_gateway.http.control import parse_body
from inferbus_gateway.http.exchange import Exchange, Sends

if TYPE_CHECKING:  # `serve` loads no NATS client
    from inferbus.jobs.store import JobStore

CANCEL_JOB = Permission("inference", Role.INFER, "job.cancel")

MAX_ROWS = 100_000  # in one body
_ROW_BYTES = 48  # of the object around a packed row
_QUICK_BYTES = 32 * 1024  # of rows or answers, which each cost more than a tensor's values


class _Rows(Struct, forbid_unknown_fields=True):
    rows: Annotated[list[Any], Meta(max_length=MAX_ROWS)]
    more: bool = False


class NewJob(_Rows):
    key: str | None = None
    outputs: tuple[str, ...] = ()
    parameters: dict[str, Any] | None = None
    keep_secs: float = DEFAULT_KEEP_S


class MoreRows(_Rows, kw_only=True):
    first: Annotated[int, Meta(ge=0)]


R = TypeVar("R", bound=_Rows)


class Jobs(TypedDict):
    """Ask again with `after` unless it is empty."""

    jobs: list[Job]
    after: str


class Results(TypedDict):
    state: State
    rows: int
    next: int
    results: list[JsonResult]


class JobRoutes:
    def __init__(self, service: Service, store: "JobStore | None") -> None:
        self._service = service
        self._auditor = service.auditor
        self._maybe_store = store

    def submit(self, exchange: Exchange, model: str, version: str) -> Awaitable[Job]:
        store, owner = self._store_and_owner(exchange)
        number = parse_version(version)
        headers = (exchange.head.headers.get(name, b"") for name in (b"traceparent", b"tracestate"))
        traceparent, tracestate = (header.decode("latin-1") for header in headers)

        async def opened(body: NewJob) -> tuple[str, int]:
            parameters = checked_parameters(body.parameters or {})
            key = secrets.token_hex(12) if body.key is None else body.key
            if exchange.identity is not ANYONE:
                record = self._service.registry.catalog.models.get(model)
                await self._service.tenancy.admit_job(exchange.identity, model, record, parameters)
            order = Order(model, number, body.outputs, parameters or None)
            return (await store.open(owner, key, order, body.keep_secs, Trace.read(traceparent, tracestate))).id, 0

        return self._add(exchange, exchange.parsed_body(partial(_read_rows, NewJob), _QUICK_BYTES), opened)

    def add(self, exchange: Exchange, job_id: str) -> Awaitable[Job]:
        self._store_and_owner(exchange)

        async def found(body: MoreRows) -> tuple[str, int]:
            return (await self.status(exchange, job_id)).id, body.first

        return self._add(exchange, exchange.parsed_body(partial(_read_rows, MoreRows), _QUICK_BYTES), found)

    async def status(self, exchange: Exchange, job_id: str) -> Job:
        store, owner = self._store_and_owner(exchange)
        return _if_visible(await store.status(owner, job_id), exchange)

    async def results(self, exchange: Exchange, job_id: str) -> Annotated[bytes, Sends(Results)]:
        store, owner = self._store_and_owner(exchange)
        text = _query(exchange).get("start", "0")
        if not (text.isascii() and text.isdigit() and len(text) <= 18):
            raise invalid(f"start is {quoted(text)}; expected the number of a row, from 0")
        job, answers = await store.results(owner, job_id, start := int(text))
        _if_visible(job, exchange)
        if (size := sum(map(len, answers))) <= _QUICK_BYTES:
            return _write_page(job, start, answers)
        with exchange.large_body_reader() as reader:
            return await reader.parse(size, _write_page, job, start, answers)

    async def cancel(self, exchange: Exchange, job_id: str) -> Job:
        store, owner = self._store_and_owner(exchange)
        async with self._auditor.recording(exchange, CANCEL_JOB, job_id):
            await self.status(exchange, job_id)
            return await store.cancel(owner, job_id)

    async def listing(self, exchange: Exchange) -> Jobs:
        store, owner = self._store_and_owner(exchange)
        jobs, after = await store.page_of_jobs(owner, _query(exchange).get("after", ""))
        return {"jobs": [job for job in jobs if exchange.identity.sees(job.model)], "after": after}

    async def _add(
        self, exchange: Exchange, reading: Awaitable[R], place_of: Callable[[R], Awaitable[tuple[str, int]]]
    ) -> Job:
        """`place_of` gives the job's id, and the number of the first row."""
        store, owner = self._store_and_owner(exchange)
        body = await reading
        with exchange.large_body_reader() as reader:
            reader.count(sum(map(len, body.rows)) + _ROW_BYTES * len(body.rows))
            return await store.add(owner, *await place_of(body), body.rows, body.more)

    def _store_and_owner(self, exchange: Exchange) -> "tuple[JobStore, str]":
        if self._maybe_store is None:
            problem = "`inferbus serve` has nowhere to keep jobs; run `inferbus up` in its place"
            raise InferError(Code.UNIMPLEMENTED, f"{problem}, or score a file with `inferbus batch`")
        from inferbus.jobs.subjects import owner_of

        return self._maybe_store, owner_of(exchange.identity.tenant)


def _read_rows(kind: type[R], text: Buffer) -> R:
    """Give the body with its rows packed."""
    body = parse_body(kind, text)
    rows, body.rows = body.rows, []
    if len(msgspec.json.encode(body)) > QUICK_BYTES:
        raise invalid(f"the job's key, outputs and parameters exceed {MAX_ORDER_BYTES} bytes")
    body.rows = [pack_row(row_from_json(row)) for row in rows]
    return body


def _write_page(job: Job, start: int, answers: list[bytes]) -> bytes:
    results = [result_as_json(unpack_answer(row, answer)) for row, answer in enumerate(answers, start)]
    # Not msgspec, which would write null for NaN and the infinities.
    page: Results = {"state": job.state, "rows": job.rows, "next": start + len(results), "results": results}
    return json.dumps(page, separators=(",", ":")).encode()


def _if_visible(job: Job, exchange: Exchange) -> Job:
    """A tenant's keys may be for different models."""
    if not exchange.identity.sees(job.model):
        raise no_such_job(job.id)
    return job


def _query(exchange: Exchange) -> dict[str, str]:
    return dict(parse_qsl(exchange.head.target.decode(errors="replace").partition("?")[2]))

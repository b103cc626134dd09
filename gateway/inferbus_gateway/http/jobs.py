"""The HTTP routes of jobs. Each reads its body before it waits, and gives what to send as JSON."""

import json
import secrets
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import parse_qsl

from msgspec import Meta, Raw, Struct

from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.jobs.records import DEFAULT_KEEP_S, Job, Order, no_such_job
from inferbus.jobs.rows import pack_row, result_as_json, row_from_json, unpack_answer
from inferbus.messages import checked_parameters
from inferbus.tracing.records import Trace
from inferbus_gateway.access.identity import ANYONE, Permission, Role
from inferbus_gateway.descriptions import Json, parse_version
from inferbus_gateway.http.control import read_body
from inferbus_gateway.http.exchange import Exchange
from inferbus_gateway.service import Service

if TYPE_CHECKING:  # `serve` loads no NATS client
    from inferbus.jobs.store import JobStore

CANCEL_JOB = Permission("inference", Role.INFER, "job.cancel")

MAX_ROWS = 100_000  # in one body
MAX_STORING_BYTES = 2**29  # of all the bodies on their way to NATS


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


class Jobs:
    def __init__(self, service: Service, store: "JobStore | None") -> None:
        self._service = service
        self._auditor = service.auditor
        self._maybe_store = store
        self._storing_bytes = 0

    def submit(self, exchange: Exchange, model: str, version: str) -> Awaitable[Job]:
        store, owner = self._store_and_owner(exchange)
        body = read_body(exchange, NewJob)
        number, parameters = parse_version(version), checked_parameters(body.parameters or {})
        key = secrets.token_hex(12) if body.key is None else body.key
        headers = (exchange.head.headers.get(name, b"") for name in (b"traceparent", b"tracestate"))
        traceparent, tracestate = (header.decode("latin-1") for header in headers)

        async def opened() -> str:
            if exchange.identity is not ANYONE:
                record = self._service.registry.catalog.models.get(model)
                await self._service.tenancy.admit_job(exchange.identity, model, record, parameters)
            order = Order(model, number, body.outputs, parameters or None)
            return (await store.open(owner, key, order, body.keep_secs, Trace.read(traceparent, tracestate))).id

        return self._add(exchange, opened, 0, body)

    def add(self, exchange: Exchange, job_id: str) -> Awaitable[Job]:
        self._store_and_owner(exchange)
        body = read_body(exchange, MoreRows)

        async def found() -> str:
            return (await self.status(exchange, job_id)).id

        return self._add(exchange, found, body.first, body)

    async def status(self, exchange: Exchange, job_id: str) -> Job:
        store, owner = self._store_and_owner(exchange)
        return _if_visible(await store.status(owner, job_id), exchange)

    async def results(self, exchange: Exchange, job_id: str) -> Raw:
        store, owner = self._store_and_owner(exchange)
        text = _query(exchange).get("start", "0")
        if not (text.isascii() and text.isdigit() and len(text) <= 18):
            raise invalid(f"start is {quoted(text)}; expected the number of a row, from 0")
        job, answers = await store.results(owner, job_id, start := int(text))
        _if_visible(job, exchange)
        results = [result_as_json(unpack_answer(row, answer)) for row, answer in enumerate(answers, start)]
        # Not msgspec, which would write null for NaN and the infinities.
        page = {"state": job.state, "rows": job.rows, "next": start + len(results), "results": results}
        return Raw(json.dumps(page, separators=(",", ":")).encode())

    async def cancel(self, exchange: Exchange, job_id: str) -> Job:
        store, owner = self._store_and_owner(exchange)
        async with self._auditor.recording(exchange, CANCEL_JOB, job_id):
            await self.status(exchange, job_id)
            return await store.cancel(owner, job_id)

    async def listing(self, exchange: Exchange) -> Json:
        store, owner = self._store_and_owner(exchange)
        jobs, after = await store.page_of_jobs(owner, _query(exchange).get("after", ""))
        return {"jobs": [job for job in jobs if exchange.identity.sees(job.model)], "after": after}

    async def _add(self, exchange: Exchange, job_id: Callable[[], Awaitable[str]], first: int, body: _Rows) -> Job:
        store, owner = self._store_and_owner(exchange)
        rows, body.rows = [pack_row(row_from_json(row)) for row in body.rows], []
        if self._storing_bytes > MAX_STORING_BYTES:
            raise InferError(Code.UNAVAILABLE, f"over {MAX_STORING_BYTES} bytes of rows are being stored; retry later")
        self._storing_bytes += (size := sum(map(len, rows)))
        try:
            return await store.add(owner, await job_id(), first, rows, body.more)
        finally:
            self._storing_bytes -= size

    def _store_and_owner(self, exchange: Exchange) -> "tuple[JobStore, str]":
        if self._maybe_store is None:
            problem = "`inferbus serve` has nowhere to keep jobs; run `inferbus up` in its place"
            raise InferError(Code.UNIMPLEMENTED, f"{problem}, or score a file with `inferbus batch`")
        from inferbus.jobs.subjects import owner_of

        return self._maybe_store, owner_of(exchange.identity.tenant)


def _if_visible(job: Job, exchange: Exchange) -> Job:
    """A tenant's keys may be for different models."""
    if not exchange.identity.sees(job.model):
        raise no_such_job(job.id)
    return job


def _query(exchange: Exchange) -> dict[str, str]:
    return dict(parse_qsl(exchange.head.target.decode(errors="replace").partition("?")[2]))

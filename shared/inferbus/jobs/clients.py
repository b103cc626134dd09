"""`Client.jobs` and `AsyncClient.jobs`."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from inferbus.jobs.producer import Producer, blocks_of
from inferbus.jobs.questions import Open
from inferbus.jobs.records import DEFAULT_KEEP_S, Job
from inferbus.mapping.options import output_names, version_number
from inferbus.mapping.rows import RowResult, check_are_rows
from inferbus.protocol.messages import Parameters, checked_parameters
from inferbus.system.loop_thread import LoopThread

T = TypeVar("T")
P = ParamSpec("P")

Connect = Callable[[], Awaitable[Producer]]


class AsyncJobs:
    """Rows that the cluster keeps, and works through, whatever becomes of the process that submitted them."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect

    async def submit(
        self,
        model: str,
        rows: Iterable[object],
        *,
        key: str | None = None,
        outputs: Sequence[str] = (),
        version: int | None = None,
        parameters: Parameters | None = None,
        keep_s: float = DEFAULT_KEEP_S,
        traceparent: str = "",
    ) -> Job:
        """Store rows, which are like those of `map`, and return once all are on disk.

        With the same `key` and rows again, it gives the same job, and sends only what that lacks.
        """
        producer = await self._connect()
        opened = await producer.open(_opening(model, rows, key, outputs, version, parameters, keep_s, traceparent))
        for block in blocks_of(rows, opened):
            job = await producer.add(block)
        return job

    async def status(self, job_id: str) -> Job:
        return await (await self._connect()).status(job_id)

    async def results(self, job_id: str, *, start: int = 0, wait: bool = True) -> AsyncIterator[RowResult]:
        """Results in the rows' order, from row `start` to the last or, without `wait`, the last that is answered."""
        while page := await (await self._connect()).results(job_id, start, wait):
            start += len(page)
            for result in page:
                yield result

    async def cancel(self, job_id: str) -> Job:
        """Drop the rows that wait. Those answered can still be read."""
        return await (await self._connect()).cancel(job_id)

    async def list(self) -> Sequence[Job]:
        """The jobs that have not expired, oldest first."""
        return await (await self._connect()).jobs()


class Jobs:
    """The blocking twin of `AsyncJobs`. Rows are read in the caller's thread."""

    def __init__(self, connect: Connect, thread: LoopThread) -> None:
        self._connect = connect
        self._thread = thread

    def submit(
        self,
        model: str,
        rows: Iterable[object],
        *,
        key: str | None = None,
        outputs: Sequence[str] = (),
        version: int | None = None,
        parameters: Parameters | None = None,
        keep_s: float = DEFAULT_KEEP_S,
        traceparent: str = "",
    ) -> Job:
        opened = self._ask(Producer.open, _opening(model, rows, key, outputs, version, parameters, keep_s, traceparent))
        for block in blocks_of(rows, opened):
            job = self._ask(Producer.add, block)
        return job

    def status(self, job_id: str) -> Job:
        return self._ask(Producer.status, job_id)

    def results(self, job_id: str, *, start: int = 0, wait: bool = True) -> Iterator[RowResult]:
        while page := self._ask(Producer.results, job_id, start, wait):
            start += len(page)
            yield from page

    def cancel(self, job_id: str) -> Job:
        return self._ask(Producer.cancel, job_id)

    def list(self) -> Sequence[Job]:
        return self._ask(Producer.jobs)

    def _ask(self, method: Callable[Concatenate[Producer, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        async def ask() -> T:
            return await method(await self._connect(), *args, **kwargs)

        return self._thread.run(ask())


def _opening(
    model: str,
    rows: object,
    key: str | None,
    outputs: Sequence[str],
    version: int | None,
    parameters: Parameters | None,
    keep_s: float,
    traceparent: str,
) -> Open:
    check_are_rows(rows)
    return Open(
        model,
        secrets.token_hex(12) if key is None else key,
        version_number(version),
        output_names(outputs),
        checked_parameters(parameters or {}),
        float(keep_s),
        traceparent,
    )

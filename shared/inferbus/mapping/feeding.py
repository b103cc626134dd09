"""Reads the user's rows into a `Mapper`, in the user's own thread or task, and hands back its results."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Generator, Iterable

from inferbus.description import Description
from inferbus.mapping.mapper import Block, Mapper
from inferbus.mapping.rows import RowResult, check_are_rows, encode_row
from inferbus.system.errors import InferError
from inferbus.system.loop_thread import LoopThread

READ_FOR_S = 0.05  # then a slow source's rows are sent, rather than kept for company
MAX_BLOCK_BYTES = 16 * 2**20


class _Blocks:
    def __init__(self, model: Description) -> None:
        self._model = model
        self._indexes = itertools.count()
        self.begin(0)

    def begin(self, room: int) -> None:
        self.block: Block = []
        self._room, self._bytes, self._until = room, 0, time.monotonic() + READ_FOR_S

    @property
    def wants_more(self) -> bool:
        if len(self.block) >= self._room:
            return False
        return not self.block or (self._bytes < MAX_BLOCK_BYTES and time.monotonic() < self._until)

    def add(self, values: object) -> None:
        """An error in place of a row is passed on as that row's result."""
        index = next(self._indexes)
        try:
            if isinstance(values, InferError):
                raise values
            self.block.append(row := encode_row(self._model, index, values))
            self._bytes += row.weight
        except InferError as error:
            self.block.append(RowResult(index, {}, error.with_traceback(None)))


def feed(mapper: Mapper, rows: Iterable[object], thread: LoopThread) -> Generator[RowResult, None, None]:
    """The mapper lives on `thread`."""
    check_are_rows(rows)
    blocks, source, ended = _Blocks(mapper.model), iter(rows), False
    try:
        while True:
            results, room = thread.run(mapper.exchange(blocks.block, ended))
            if not (results or room):
                return
            yield from results
            blocks.begin(room)
            try:
                while blocks.wants_more:
                    blocks.add(next(source))
            except StopIteration:
                ended = True
    finally:
        # Not waited for: a generator may be collected on the loop's own thread, or after that has ended.
        with contextlib.suppress(RuntimeError):
            thread.loop.call_soon_threadsafe(mapper.stop)


async def feed_async(
    open_mapper: Callable[[], Awaitable[Mapper]], rows: Iterable[object] | AsyncIterable[object]
) -> AsyncGenerator[RowResult, None]:
    check_are_rows(rows, may_be_async=True)
    mapper = await open_mapper()
    blocks, ended = _Blocks(mapper.model), False
    source = aiter(rows) if isinstance(rows, AsyncIterable) else _as_async(rows)
    # A source that waits must hold up neither the rows that it has given nor their results.
    reading: asyncio.Future[object] | None = None
    try:
        while True:
            results, room = await mapper.exchange(blocks.block, ended)
            await asyncio.sleep(0)  # rows that are all bad never wait for anything
            if not (results or room):
                return
            for result in results:
                yield result
            blocks.begin(room)
            try:
                while blocks.wants_more:
                    if not isinstance(rows, AsyncIterable):
                        blocks.add(await anext(source))
                        continue
                    reading = reading or asyncio.ensure_future(anext(source))
                    await asyncio.wait([reading], timeout=READ_FOR_S)
                    if not reading.done():
                        break
                    read, reading = reading, None
                    blocks.add(read.result())
            except StopAsyncIteration:
                ended = True
    finally:
        mapper.stop()
        if reading is not None:
            reading.cancel()


async def _as_async(rows: Iterable[object]) -> AsyncIterator[object]:
    for row in rows:
        yield row

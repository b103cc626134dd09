"""Sends rows to a model in requests of several, and sees that each ends in one result. It lives on the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from inferbus.bus.base import is_outage
from inferbus.caller import Call, Caller
from inferbus.description import Description, describe, describe_all, pins_of
from inferbus.mapping.options import MapOptions
from inferbus.mapping.pace import MAX_BLOCK_ROWS, MIN_REQUESTS, Pace
from inferbus.mapping.rows import Row, RowResult, as_tensors, check_takes_rows, split_outputs
from inferbus.protocol.messages import PINS, Pins, Reply, Request
from inferbus.protocol.pins import ReplacedError, as_parameter, extended, is_refusal
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, quoted

MAX_UNANSWERED_ROWS = 4096
MAX_HELD_ROWS = 16384  # read and not yet handed back
MAX_HELD_BYTES = 256 * 2**20
BACKGROUND_FILL = 0.8  # of the time that the model allows a background batch, since a request is never split
LIVE_REQUEST_S = 0.1
FIRST_PAUSE_S = 0.1
MAX_PAUSE_S = 2.0
MAX_STRIKES = 6
MAX_FAILED_REQUESTS = 1024  # waiting to be sent again, before new rows wait too
PROBE_TIMEOUT_S = 10.0
REPLACED_AFTER_S = 5.0  # of refusals alone. While a fleet changes over, some workers still have the pinned version

# These may be the fleet's doing rather than the row's.
_PASSING = frozenset((Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.RESOURCE_EXHAUSTED, Code.NOT_FOUND))
_DISCONNECTED = InferError(Code.UNAVAILABLE, "the connection to NATS is lost; see that it runs, then retry")

Block = list[Row | RowResult]  # a row that could not be encoded is its own result


@dataclass(eq=False, slots=True)
class _Chunk:
    """The rows of one request."""

    rows: list[Row]
    sent_at: float = field(default=0, kw_only=True)
    strikes: int = 0  # passing errors while a worker served the model
    outages: int = field(default=0, kw_only=True)  # which are never its fault
    answers_before: int | None = None  # how many others had been answered when it first failed

    @property
    def weight(self) -> int:
        return len(self.rows) * self.rows[-1].weight  # the last is the longest, and the rest may be padded to it


class Mapper:
    def __init__(self, caller: Caller, model: Description, options: MapOptions, pins: Pins) -> None:
        check_takes_rows(model, options.outputs)
        self.model = model
        self.pins = pins  # replaced whenever a row has called another model, before its result is given
        self._parameters = (options.parameters or {}) | {PINS: as_parameter(model.name, pins)}
        self._caller = caller
        self._options = options
        most = 1 if model.at_most_once else min(model.max_batch_size, options.batch_size or MAX_BLOCK_ROWS)
        self._max_rows = max(1, most)
        target_s = BACKGROUND_FILL * model.background_batch_s if options.background else LIVE_REQUEST_S
        self._pace = Pace(target_s, time.monotonic())
        self._unsent: deque[Row] = deque()
        self._again: deque[_Chunk] = deque()
        self._calls: dict[_Chunk, Call] = {}
        self._failed: list[tuple[_Chunk, InferError]] = []
        self._recovery: asyncio.Task[None] | None = None
        self._results: dict[int, tuple[RowResult, int]] = {}  # each with the bytes that it holds
        self._next_index = self._answers = 0
        self._held_rows = self._held_bytes = self._sent_rows = self._sent_weight = 0
        self._largest_answer_bytes = 0  # of one row
        self._ended = False
        self._stalled_since: float | None = None
        self._refused_since: float | None = None
        self._fatal: InferError | None = None
        self._changed = asyncio.Event()

    @classmethod
    async def open(cls, caller: Caller, model: str, options: MapOptions, pins: Pins | None = None) -> "Mapper":
        """Without `pins`, the versions that serve now answer every row. With them, it may raise `ReplacedError`."""
        give_up_at = time.monotonic() + REPLACED_AFTER_S
        while True:
            try:
                described = await describe(caller, model, options.version, options.timeout_s, pins)
                break
            except InferError as error:
                if not is_refusal(error):
                    raise
                if time.monotonic() > give_up_at:
                    raise ReplacedError(error) from None
            await asyncio.sleep(FIRST_PAUSE_S)
        return cls(
            caller, described, options, pins or pins_of(await describe_all(caller, described, options.timeout_s))
        )

    async def exchange(self, block: Block, ended: bool) -> tuple[list[RowResult], int]:
        """Take rows, and wait until there are results to give or room for more rows. Neither means the end."""
        self._add(block)
        self._ended = ended
        while True:
            results = self._take_results()
            self._send()
            if results or self._room() or (ended and not self._held_rows):
                return results, self._room()
            if self._fatal is not None:
                raise self._fatal
            self._changed.clear()
            await self._changed.wait()

    def stop(self, error: InferError | None = None) -> None:
        """Withdraw whatever is unanswered."""
        self._fatal = self._fatal or error or InferError(Code.CANCELLED, "the client was closed before the last row")
        for call in self._calls.values():
            call.cancel()
        self._calls.clear()
        if self._recovery is not None:
            self._recovery.cancel()
        self._changed.set()

    def _add(self, block: Block) -> None:
        rows = [each for each in block if isinstance(each, Row)]
        self._results.update({each.index: (each, 0) for each in block if not isinstance(each, Row)})
        if self._max_rows > 1:  # rows of like length waste the least on padding
            rows.sort(key=lambda row: (row.weight, row.shapes))
        self._unsent.extend(rows)
        self._held_rows += len(block)
        self._held_bytes += sum(row.weight for row in rows)

    def _room(self) -> int:
        if self._ended or self._fatal or len(self._unsent) >= self._pace.block_rows:
            return 0
        owed_bytes = (self._held_rows - len(self._results)) * self._largest_answer_bytes
        rows = (MAX_HELD_BYTES - self._held_bytes - owed_bytes) // max(1, self._largest_answer_bytes)
        room = min(self._pace.block_rows, MAX_HELD_ROWS - self._held_rows, rows)
        return max(room, 0 if self._held_rows >= MIN_REQUESTS else 1)

    def _take_results(self) -> list[RowResult]:
        if self._options.ordered:
            taken = []
            while (entry := self._results.pop(self._next_index, None)) is not None:
                taken.append(entry)
                self._next_index += 1
        else:
            taken, self._results = list(self._results.values()), {}
        self._held_rows -= len(taken)
        self._held_bytes -= sum(size for _, size in taken)
        return [result for result, _ in taken]

    def _send(self) -> None:
        options = self._options
        while (self._again or self._unsent) and self._fatal is None and self._window_is_open():
            chunk = self._again.popleft() if self._again else self._next_chunk()
            request = Request(
                self.model.name,
                as_tensors(self.model, chunk.rows),
                self.model.version,
                tuple(options.outputs),
                parameters=self._parameters,
                timeout_s=options.timeout_s,
                background=options.background,
                trace=options.trace,
            )
            chunk.sent_at = time.monotonic()
            try:
                self._calls[chunk] = self._caller.call(request, partial(self._receive, chunk))
            except InferError as error:
                self._handle_error(chunk, error.with_traceback(None))
            else:
                self._sent_rows += len(chunk.rows)
                self._sent_weight += chunk.weight

    def _window_is_open(self) -> bool:
        if len(self._failed) >= (1 if self.model.at_most_once else MAX_FAILED_REQUESTS):
            return False
        has_room = self._sent_weight < self._pace.window_weight and self._sent_rows < MAX_UNANSWERED_ROWS
        return has_room or len(self._calls) < MIN_REQUESTS

    def _next_chunk(self) -> _Chunk:
        unsent = self._unsent
        rows, budget = [unsent.popleft()], MAX_HELD_BYTES if self._options.batch_size else self._pace.request_weight
        while unsent and len(rows) < self._max_rows and unsent[0].shapes == rows[0].shapes:
            if unsent[0].weight < rows[-1].weight or (len(rows) + 1) * unsent[0].weight > budget:
                break
            rows.append(unsent.popleft())
        return _Chunk(rows)

    def _receive(self, chunk: _Chunk, reply: Reply) -> None:
        del self._calls[chunk]
        self._sent_rows -= len(chunk.rows)
        self._sent_weight -= chunk.weight
        try:
            if error := (reply.called and self._pin_called(reply.called)) or reply.error:
                self._handle_error(chunk, error)
            else:
                self._handle_answer(chunk, reply)
        except InferError as error:  # outputs that cannot be read
            self._blame(chunk, error.with_traceback(None))
        self._send()
        self._changed.set()

    def _pin_called(self, called: Pins) -> InferError | None:
        """Gives a refusal if other versions have answered than did for the rows before."""
        try:
            pins = extended(self.pins, called)
        except InferError as error:
            return error.with_traceback(None)
        if pins is not self.pins:
            self.pins, self._parameters = pins, self._parameters | {PINS: as_parameter(self.model.name, pins)}
        return None

    def _handle_answer(self, chunk: _Chunk, reply: Reply) -> None:
        count, now, compute = len(chunk.rows), time.monotonic(), reply.compute
        if (outputs := split_outputs(self.model, reply.outputs, count)) is None:
            self._max_rows = 1  # the model takes a request for one row, whatever its config says
            self._again.extend(_Chunk([row]) for row in chunk.rows)
            return
        self._answers, self._stalled_since, self._refused_since = self._answers + 1, None, None
        compute_s = (compute.input_ns + compute.infer_ns + compute.output_ns) / 1e9
        self._pace.answered(count, chunk.weight, now - chunk.sent_at, compute_s, now)
        size = sum(len(tensor.data) for tensor in reply.outputs) // count
        self._largest_answer_bytes = max(self._largest_answer_bytes, size)
        for row, arrays in zip(chunk.rows, outputs, strict=True):
            self._finish(row, RowResult(row.index, arrays, None, reply.version), size)

    def _finish(self, row: Row, result: RowResult, size: int) -> None:
        self._results[row.index] = result, size
        self._held_bytes += size - row.weight

    def _handle_error(self, chunk: _Chunk, error: InferError) -> None:
        if is_refusal(error):
            self._refused_since = self._refused_since or time.monotonic()
        elif error.code not in _PASSING and not is_outage(error):
            self._answers, self._stalled_since = self._answers + 1, None
            self._blame(chunk, error)
            return
        if chunk.answers_before is None:
            chunk.answers_before = self._answers
        self._stalled_since = self._stalled_since or time.monotonic()
        self._failed.append((chunk, error))
        if self._recovery is None:
            self._recovery = tasks.spawn(self._recover())

    def _blame(self, chunk: _Chunk, error: InferError) -> None:
        """One row may have failed the request, so each gets a request of its own."""
        if len(chunk.rows) == 1:
            self._finish(chunk.rows[0], RowResult(chunk.rows[0].index, {}, error), 0)
        else:
            self._again.extend(_Chunk([row], chunk.strikes, chunk.answers_before) for row in chunk.rows)

    async def _recover(self) -> None:
        """Send failed requests again once a worker answers for the model."""
        while self._failed:
            self._pace.back_off()
            setbacks = min(MAX_STRIKES, *(chunk.strikes + chunk.outages for chunk, _ in self._failed))
            await asyncio.sleep(min(MAX_PAUSE_S, FIRST_PAUSE_S * 2**setbacks))
            trouble = self._failed[-1][1]
            if is_refusal(trouble) and self._is_replaced():
                self.stop(ReplacedError(trouble))
                return
            try:
                await describe(self._caller, self.model.name, self._options.version, PROBE_TIMEOUT_S)
            except InferError as error:
                trouble = error if self._caller.bus.connected else _DISCONNECTED
                await asyncio.sleep(MAX_PAUSE_S / 2)
            else:
                failed, self._failed = self._failed, []
                self._judge(failed)
            if self._stalled_since and time.monotonic() - self._stalled_since > self._options.timeout_s:
                silence = f"model {quoted(self.model.name)} answered no row for {self._options.timeout_s:g} s"
                self.stop(InferError(trouble.code, f"{silence}: {trouble.message}"))
            self._send()
            self._changed.set()
        self._recovery = None

    def _is_replaced(self) -> bool:
        """A request that has been out for long is with a worker that did not refuse it."""
        since = time.monotonic() - REPLACED_AFTER_S
        is_held = any(chunk.sent_at < since + REPLACED_AFTER_S / 2 for chunk in self._calls)
        return self.model.at_most_once or (
            self._refused_since is not None and self._refused_since < since and not is_held
        )

    def _judge(self, failed: Sequence[tuple[_Chunk, InferError]]) -> None:
        """A row is at fault if it keeps failing while others are answered, or when no others are left to try."""
        for chunk, error in failed:
            if (is_refusal(error) or is_outage(error)) and not self.model.at_most_once:
                chunk.outages += is_outage(error)
                self._again.append(chunk)
                continue
            chunk.strikes += MAX_STRIKES // 2 if error.code is Code.DEADLINE_EXCEEDED else 1
            guilty = chunk.strikes >= MAX_STRIKES and (self._ended or self._answers != chunk.answers_before)
            if guilty or self.model.at_most_once or (chunk.strikes > 1 and len(chunk.rows) > 1):
                self._blame(chunk, error)
            else:
                self._again.append(chunk)

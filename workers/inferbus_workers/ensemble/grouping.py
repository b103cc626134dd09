"""Gathers an ensemble's requests into groups, and decides when each starts."""

import asyncio
import time
from collections.abc import Callable, Sequence

from inferbus.bus.base import Delivery
from inferbus_workers.ensemble.request import Member
from inferbus_workers.repository.signature import Accepted

LOOK_EVERY_NS = 50_000_000
BUSY_SHARE = 0.5  # of this thread's time. Only then is it worth waiting for a larger group
MAX_WAIT_S = 0.01

Start = Callable[[Accepted, Sequence[Member], Callable[[], None] | None], None]  # and what to call at the group's end


class Grouper:
    """A group starts when it is full, or at the end of the loop turn; in a busy worker, once the last has ended.

    A request that nothing could join starts at once.
    """

    def __init__(self, max_rows: Callable[[], int], start: Start) -> None:
        self._max_rows = max_rows
        self._start = start
        self._loop = asyncio.get_running_loop()
        self._forming: dict[tuple[int, str], tuple[Accepted, list[Member]]] = {}
        self._due: asyncio.Handle | None = None
        self._rows = self._running = self._looked_at_ns = self._worked_ns = 0
        self._is_busy = False

    def add(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        if arrived_ns - self._looked_at_ns > LOOK_EVERY_NS:
            self._look(arrived_ns)
        request, member = delivery.request, (delivery, arrived_ns)
        if self._rows < 2 * accepted.rows or request.background or request.trace is not None:
            self._start(accepted, (member,), None)
            return
        # Requests with like tensors share one verdict.
        kind = id(accepted), repr(request.parameters) if request.parameters else ""
        _, members = self._forming.get(kind) or self._open(kind, accepted)
        members.append(member)
        if (len(members) + 1) * accepted.rows > self._rows:
            self._close(*self._forming.pop(kind))

    def _look(self, now_ns: int) -> None:
        worked_ns = time.thread_time_ns()
        self._is_busy = worked_ns - self._worked_ns > BUSY_SHARE * (now_ns - self._looked_at_ns)
        self._rows, self._looked_at_ns, self._worked_ns = self._max_rows(), now_ns, worked_ns

    def _open(self, kind: tuple[int, str], accepted: Accepted) -> tuple[Accepted, list[Member]]:
        if self._due is None:
            waits = self._is_busy and self._running
            self._due = self._loop.call_later(MAX_WAIT_S if waits else 0, self._close_all)
        return self._forming.setdefault(kind, (accepted, []))

    def _close_all(self) -> None:
        if self._due is not None:
            self._due.cancel()
        forming, self._forming, self._due = self._forming, {}, None
        for accepted, members in forming.values():
            self._close(accepted, members)

    def _close(self, accepted: Accepted, members: list[Member]) -> None:
        self._running += 1
        self._start(accepted, members, self._ended)

    def _ended(self) -> None:
        self._running -= 1
        if self._forming and not self._running:
            self._close_all()

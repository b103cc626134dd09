"""Gathers an ensemble's requests into convoys, and decides when they leave."""

import asyncio
import time
from collections.abc import Callable

from inferbus.bus.base import Delivery
from inferbus_workers.ensemble.convoy import Member
from inferbus_workers.repository.signature import Accepted

LOOK_EVERY_NS = 50_000_000
BUSY_SHARE = 0.5  # of this thread's time. Only then is it worth waiting for a larger convoy
MAX_WAIT_S = 0.01

Depart = Callable[[Accepted, list[Member], Callable[[], None]], None]  # and what to call when the convoy has ended


class Depot:
    """A convoy leaves when it is full, or at the end of the loop turn; in a busy worker, once the last has ended."""

    def __init__(self, most_rows: Callable[[], int], depart: Depart) -> None:
        self._most_rows = most_rows
        self._depart = depart
        self._loop = asyncio.get_running_loop()
        self._gathering: dict[tuple[int, str], tuple[Accepted, list[Member]]] = {}
        self._due: asyncio.Handle | None = None
        self._rows = self._under_way = self._looked_at_ns = self._worked_ns = 0
        self._is_busy = False

    def takes(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> bool:
        if arrived_ns - self._looked_at_ns > LOOK_EVERY_NS:
            self._look(arrived_ns)
        request = delivery.request
        if self._rows < 2 * accepted.rows or request.background or request.trace is not None:
            return False
        # Requests with like tensors share one verdict.
        kind = id(accepted), repr(request.parameters) if request.parameters else ""
        _, members = self._gathering.get(kind) or self._open(kind, accepted)
        members.append((delivery, arrived_ns))
        if (len(members) + 1) * accepted.rows > self._rows:
            self._send(*self._gathering.pop(kind))
        return True

    def _look(self, now_ns: int) -> None:
        worked_ns = time.thread_time_ns()
        self._is_busy = worked_ns - self._worked_ns > BUSY_SHARE * (now_ns - self._looked_at_ns)
        self._rows, self._looked_at_ns, self._worked_ns = self._most_rows(), now_ns, worked_ns

    def _open(self, kind: tuple[int, str], accepted: Accepted) -> tuple[Accepted, list[Member]]:
        if self._due is None:
            waits = self._is_busy and self._under_way
            self._due = self._loop.call_later(MAX_WAIT_S if waits else 0, self._send_all)
        return self._gathering.setdefault(kind, (accepted, []))

    def _send_all(self) -> None:
        if self._due is not None:
            self._due.cancel()
        gathering, self._gathering, self._due = self._gathering, {}, None
        for accepted, members in gathering.values():
            self._send(accepted, members)

    def _send(self, accepted: Accepted, members: list[Member]) -> None:
        self._under_way += 1
        self._depart(accepted, members, self._ended)

    def _ended(self) -> None:
        self._under_way -= 1
        if self._gathering and not self._under_way:
            self._send_all()

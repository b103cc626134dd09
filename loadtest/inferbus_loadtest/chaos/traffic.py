"""Steady callers of every kind on every gateway, and a record of how each request ended."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Awaitable
from typing import NamedTuple

from inferbus.system import tasks
from inferbus_loadtest.chaos.calls import PATIENCE_S, Line, Outcome, Verdict
from inferbus_loadtest.members import Member

RERUNNABLE = ("plain", "ensemble", "large", "forked")
SEQUENCE_LENGTH = 6

# For each gateway: how many callers there are of a kind, and their share of the rate.
_MIX = {"plain": (4, 0.525), "ensemble": (2, 0.25), "large": (1, 0.01), "streamed": (1, 0.04), "sequence": (2, 0.15)}
_MIX |= {"kept": (1, 0.02), "forked": (1, 0.005)}
_AFTER_ERROR_S = 0.1


class Entry(NamedTuple):
    kind: str
    gateway: Member
    began_at: float
    ended_at: float
    outcome: Outcome
    detail: str


class Traffic:
    def __init__(self, gateways: list[Member], rate: float) -> None:
        self.entries: list[Entry] = []
        self._gateways = gateways
        self._rate = rate
        self._numbers = itertools.count(1)
        self._right_at: dict[int, float] = {}  # when each caller's last right request began
        self._stopping = False

    @contextlib.asynccontextmanager
    async def flowing(self) -> AsyncIterator[None]:
        lines, callers = [Line(gateway.port) for gateway in self._gateways], list[asyncio.Task[None]]()
        for gateway, line in zip(self._gateways, lines, strict=True):
            for kind, (count, share) in _MIX.items():
                gap_s = count * len(lines) / (share * self._rate)
                for _ in range(count):
                    self._right_at[caller := len(callers) + 1] = 0
                    callers.append(asyncio.create_task(self._keep_calling(caller, kind, gateway, line, gap_s)))
        try:
            yield
            self._stopping = True
            await asyncio.gather(*callers)
        finally:
            await tasks.cancel(*callers)
            for line in lines:
                await line.close()

    async def recovered(self) -> bool:
        """Wait until every caller has had a right answer to a request sent from now on."""
        since = time.monotonic()
        await tasks.poll_until(lambda: min(self._right_at.values()) > since, PATIENCE_S + 5)
        return min(self._right_at.values()) > since

    async def _keep_calling(self, caller: int, kind: str, gateway: Member, line: Line, gap_s: float) -> None:
        total = place = 0
        while place or not self._stopping:
            number, began_at = next(self._numbers), time.monotonic()
            call: Awaitable[Verdict]
            if kind == "sequence":  # always under one id, which is the harder case after a failure
                total = total + number if place else number
                call = line.in_sequence(caller, number, total, place == 0, place == SEQUENCE_LENGTH - 1)
            else:
                call = getattr(line, kind)(number)
            outcome, detail = await call
            self.entries.append(Entry(kind, gateway, began_at, time.monotonic(), outcome, detail))
            if outcome is Outcome.RIGHT:
                self._right_at[caller] = began_at
            place = (place + 1) % SEQUENCE_LENGTH if kind == "sequence" and outcome is Outcome.RIGHT else 0
            await asyncio.sleep(began_at + gap_s - time.monotonic() if outcome is Outcome.RIGHT else _AFTER_ERROR_S)

"""Keeps each owner within its share of the disk, so that one cannot stop everyone's jobs."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from inferbus.system.errors import Code, InferError

TRUST_S = 60  # in a count, since making one reads all of an owner's jobs
TRUST_SHARE = 1 / 16  # of the limit, that may be added between counts; other processes are adding too
RECOUNT_S = 1  # for an owner that is being refused


@dataclass
class _Tally:
    counted: int = 0
    counted_at: float = -math.inf
    added: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Quota:
    def __init__(self, limit_bytes: int, count: Callable[[str], Awaitable[int]], clock: Callable[[], float]) -> None:
        """A limit of 0 is none."""
        self.limit_bytes = limit_bytes
        self._count = count
        self._clock = clock
        self._tallies: dict[str, _Tally] = {}

    async def spend(self, owner: str, size: int) -> None:
        """Raises `InferError` if the owner has no room for so many more bytes."""
        if not (size and (limit := self.limit_bytes)):
            return
        tally = self._tally_of(owner)
        async with tally.lock:
            age_s, fits = abs(self._clock() - tally.counted_at), tally.counted + tally.added + size <= limit
            if age_s > (TRUST_S if fits else RECOUNT_S) or tally.added > (limit * TRUST_SHARE if fits else 0):
                tally.counted, tally.added, tally.counted_at = await self._count(owner), 0, self._clock()
            if (used := tally.counted + tally.added) + size > limit:
                raise InferError(
                    Code.RESOURCE_EXHAUSTED,
                    f"this owner's jobs hold {used} bytes, and {size} more would pass --job-bytes-per-owner, {limit}; "
                    "cancel a job or wait for one to expire, then submit again to resume",
                )
            tally.added += size

    def forget(self, owner: str) -> None:
        self._tallies.pop(owner, None)

    def _tally_of(self, owner: str) -> _Tally:
        if owner not in self._tallies:
            since = self._clock() - TRUST_S
            kept = {name: each for name, each in self._tallies.items() if each.counted_at > since or each.lock.locked()}
            self._tallies = kept | {owner: _Tally()}
        return self._tallies[owner]

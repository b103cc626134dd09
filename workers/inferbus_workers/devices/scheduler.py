"""Whose batch may start on a device, and how large it may be. No I/O, and it is told the time.

A running batch cannot be interrupted. So beside a more urgent model, a batch is kept short enough for that model to
wait out, and does not start while that model runs. The most urgent model never waits for anything here.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from inferbus_workers.devices.batch_times import BatchTimes

IN_USE_S = 60.0  # after its last live batch, a model no longer holds the others back
PATIENCE_IN_BATCHES = 4  # a held batch starts anyway after this many times its own length
SLICE_S = 0.025  # what a model without a target is taken to bear
_TARGET_SHARE = 0.9  # the rest of a target is for the way to the worker and back
_HARMLESS_SHARE = 0.05  # of a slice: holding so short a batch would cost more than it saves
_RECENT_BATCHES = 128


class Level(enum.IntEnum):
    MAX = enum.auto()
    TARGETED = enum.auto()
    DEFAULT = enum.auto()
    MIN = enum.auto()
    BACKGROUND = enum.auto()


Rank = tuple[Level, float]  # the lowest goes first, and so among equal levels the tightest target

_BACKGROUND: Rank = (Level.BACKGROUND, 0)


class Runner(Protocol):
    """An instance."""

    background: bool  # its latest batch is
    live_at: float  # when its latest live batch began

    @property
    def occupies(self) -> bool: ...


@dataclass(eq=False)
class DeviceShare:
    """One model version on one device."""

    model: str
    rank: Rank
    times: BatchTimes
    retry: Callable[[], None]  # asks again, if there is still something to run
    queue_delay_s: float = 0
    runners: list[Runner] = field(default_factory=list)
    pids: list[int] = field(default_factory=list)
    _quickest_s: float = math.inf
    _quickest_before_s: float = math.inf
    _batches: int = 0

    def observe(self, rows: int, seconds: float) -> None:
        """Most of its batches include a wait for the device, so only the quickest shows what it needs itself."""
        self._batches += 1
        if not self._batches % _RECENT_BATCHES:
            self._quickest_before_s, self._quickest_s = self._quickest_s, math.inf
        self._quickest_s = min(self._quickest_s, seconds)

    @property
    def bearable_s(self) -> float:
        """How long another model's batch may keep it waiting."""
        if not (target_s := self.rank[1]):
            return SLICE_S
        own_s = min(self._quickest_s, self._quickest_before_s) if self._batches else 0
        return max(0, _TARGET_SHARE * target_s - self.queue_delay_s - own_s)


class DeviceScheduler:
    def __init__(self, one_at_a_time: bool, enabled: bool = True) -> None:
        """Batches on a GPU add up to one wait; those on CPU cores run side by side."""
        self.ranked = False  # live batches must ask too
        self.held: dict[DeviceShare, tuple[Rank, float]] = {}  # and since when, the earliest first
        self.shares: list[DeviceShare] = []
        self.yielding: set[Level] = set()  # whose processes run at a lower priority
        self._one_at_a_time = one_at_a_time
        self._enabled = enabled
        self._not_yet_back: set[DeviceShare] = set()

    def add(self, share: DeviceShare) -> None:
        self.shares.append(share)
        self._compare_ranks()

    def remove(self, share: DeviceShare) -> None:
        self.shares.remove(share)
        self.held.pop(share, None)
        self._compare_ranks()

    def most_rows(self, share: DeviceShare, background: bool, rows: int, now: float) -> int:
        """How many of these rows one batch may hold."""
        above = self._above(share, _BACKGROUND if background else share.rank, now)
        return share.times.rows_within(min(other.bearable_s for other in above), rows) if above else rows

    def ask(self, share: DeviceShare, background: bool, rows: int, now: float) -> float:
        """0 says to start. Else the share is held, and should ask again after this many seconds at the latest."""
        rank = _BACKGROUND if background else share.rank
        self._not_yet_back.discard(share)
        above, length_s = self._above(share, rank, now), share.times.seconds_for(rows) or 0
        if above and length_s > _HARMLESS_SHARE * min(other.bearable_s for other in above):
            _, since = self.held.get(share, (rank, now))
            if (left_s := since + PATIENCE_IN_BATCHES * length_s - now) > 0 and self._blocked(
                share, rank, since, above
            ):
                self.held[share] = rank, since
                return left_s
        self.held.pop(share, None)
        return 0

    def retry_held(self) -> None:
        """Call this when a batch has ended. A share that does not ask again has nothing left to run."""
        for share in sorted(self.held, key=self.held.__getitem__):
            self._not_yet_back = {share}
            share.retry()
            if self._not_yet_back:
                self.held.pop(share, None)

    def _compare_ranks(self) -> None:
        self.ranked = self._enabled and len({share.rank for share in self.shares}) > 1

    def _above(self, share: DeviceShare, rank: Rank, now: float) -> list[DeviceShare]:
        """A model's own live and background requests are its scheduler's to order."""
        return [
            other
            for other in (self.shares if self._enabled else ())
            if other.rank < rank
            and other.model != share.model
            and any(now - runner.live_at < IN_USE_S for runner in other.runners)
        ]

    def _blocked(self, share: DeviceShare, rank: Rank, since: float, above: list[DeviceShare]) -> bool:
        if any(runner.occupies and not runner.background for other in above for runner in other.runners):
            return True
        if not self._one_at_a_time:
            return False
        return any(runner.occupies for other in self.shares for runner in other.runners) or any(
            place < (rank, since) for other, place in self.held.items() if other is not share
        )

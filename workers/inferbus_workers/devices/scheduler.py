"""Whose batch may start on a device, and how large it may be. No I/O, and it is told the time.

A running batch cannot be interrupted. So beside a more urgent model, a batch is kept short enough for that model to
wait out, and does not start while that model runs. The most urgent model never waits for anything here.
"""

import enum
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from inferbus_workers.devices.batch_times import BatchTimes

IN_USE_S = 60.0  # after its last live batch, a model no longer holds the others back
PATIENCE_IN_BATCHES = 4  # a held batch starts anyway after this many times its own length
SLICE_S = 0.025  # what a model without a target is taken to bear
_TARGET_SHARE = 0.9  # the rest of a target is for the way to the worker and back
_HARMLESS_SHARE = 0.05  # of a slice: holding so short a batch would cost more than it saves
_RECENT_BATCHES = 128
_TRIAL_BATCHES = 16  # enough to outweigh a slow first one


class Level(enum.IntEnum):
    MAX = enum.auto()
    TARGETED = enum.auto()
    DEFAULT = enum.auto()
    MIN = enum.auto()
    BACKGROUND = enum.auto()


Rank = tuple[Level, float]  # the lowest goes first, and so among equal levels the tightest target

_BACKGROUND: Rank = (Level.BACKGROUND, 0)


@dataclass(eq=False)
class DeviceShare:
    """One model version on one device."""

    model: str
    rank: Rank
    times: BatchTimes
    retry: Callable[[], None]  # asks again, if there is still something to run
    queue_delay_s: float = 0
    instances: "list[DeviceUse]" = field(default_factory=list)  # those that serve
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
        self._yielding: set[Level] = set()  # whose processes run at a lower priority
        self._one_at_a_time = one_at_a_time
        self._enabled = enabled
        self._not_yet_back: set[DeviceShare] = set()

    def add(self, share: DeviceShare) -> None:
        if share not in self.shares:
            self.shares.append(share)
            self._compare_ranks()

    def remove(self, share: DeviceShare) -> None:
        self.shares = [other for other in self.shares if other is not share]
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
            left_s = since + PATIENCE_IN_BATCHES * length_s - now
            if left_s > 0 and self._blocked(share, rank, since, above):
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

    def yielding_shares(self) -> list[DeviceShare]:
        """Those whose processes are to run at a lower priority.

        Only root may undo that, so a level that has yielded once goes on doing so, and its models stay equals.
        """
        top = min(share.rank[0] for share in self.shares)
        self._yielding |= {share.rank[0] for share in self.shares if self.ranked and share.rank[0] > top}
        return [share for share in self.shares if share.rank[0] in self._yielding]

    def _compare_ranks(self) -> None:
        self.ranked = self._enabled and len({share.rank for share in self.shares}) > 1

    def _above(self, share: DeviceShare, rank: Rank, now: float) -> list[DeviceShare]:
        """A model's own live and background requests are its scheduler's to order."""
        return [
            other
            for other in (self.shares if self._enabled else ())
            if other.rank < rank
            and other.model != share.model
            and any(now - each.live_at < IN_USE_S for each in other.instances)
        ]

    def _blocked(self, share: DeviceShare, rank: Rank, since: float, above: list[DeviceShare]) -> bool:
        if any(each.occupies and not each.background for other in above for each in other.instances):
            return True
        if not self._one_at_a_time:
            return False
        return any(each.occupies for other in self.shares for each in other.instances) or any(
            place < (rank, since) for other, place in self.held.items() if other is not share
        )


class DeviceUse:
    """What one instance does on its device. Its model's scheduler starts a batch here, and its handle ends it."""

    def __init__(
        self, scheduler: DeviceScheduler, share: DeviceShare, model_times: BatchTimes, peers: "Sequence[DeviceUse]" = ()
    ) -> None:
        """`peers` are all those of a process that takes one batch more than it has instances, this one included."""
        self.scheduler = scheduler
        self.share = share
        self.peers = peers
        self.pids: Sequence[int] = ()
        self.occupies = False  # the device, which it does not while it waits for another model
        self.background = False  # its latest batch is
        self.live_at = -math.inf  # when its latest live batch began
        self._model_times = model_times
        self._serves = False
        self._timed_rows = 0  # of its latest batch, if that one's time is worth learning from

    @property
    def would_wait(self) -> bool:
        """A batch sent now would be one more than there are instances. On a GPU it is copied, and then waits."""
        return bool(self.peers) and all(other.occupies for other in self.peers if other is not self)

    def join(self, now: float, pids: Sequence[int] = ()) -> None:
        """Call this after warm-up, whose batches are slow."""
        self._serves, self.pids = True, pids
        self.share.instances.append(self)
        self.scheduler.add(self.share)
        if self.share.rank[0] < Level.DEFAULT:  # so that its very first request is protected too
            self.live_at = now

    def withdraw(self) -> None:
        self.share.instances.remove(self)

    def most_rows(self, background: bool, rows: int, now: float) -> int:
        return self.scheduler.most_rows(self.share, background, rows, now)

    def ask(self, background: bool, rows: int, now: float) -> float:
        return self.scheduler.ask(self.share, background, rows, now)

    def start(self, rows: int, background: bool, now: float) -> None:
        self.occupies, self.background = True, background
        self._timed_rows = rows if self._serves and not (self.peers and self.would_wait) else 0
        if not background:
            self.live_at = now

    def succeeded(self, seconds: float) -> None:
        if rows := self._timed_rows:
            self._model_times.observe(rows, seconds)
            if self.share.times is not self._model_times:
                self.share.times.observe(rows, seconds)
            if self.share.rank[1]:
                self.share.observe(rows, seconds)

    def leave(self) -> None:
        """Follow this with the scheduler's `retry_held`."""
        self.occupies = False


def quickest_first(idle: Iterable[DeviceUse]) -> list[DeviceUse]:
    """By when a row would be done on each, if those before it had one too. An unknown device is worth a try."""
    chosen, done_in_s = Counter[DeviceShare](), {}
    for use in idle:
        share = use.share
        chosen[share] += 1
        known_s = share.times.seconds_for(1) if share.times.batches > _TRIAL_BATCHES else None
        done_in_s[use] = (chosen[share] + sum(each.occupies for each in share.instances)) * (known_s or 1e-9)
    return sorted(done_in_s, key=done_in_s.__getitem__)

"""Decides which waiting requests run together, and when. No I/O, and it is told the time."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Generic, Protocol, TypeVar


class Batchable(Protocol):
    rows: int
    shapes: Hashable
    arrived_ns: int
    rank: int
    length: int


MAX_CANDIDATES = 1024  # that are compared for padding

_ARRIVAL: Callable[[Batchable], int] = attrgetter("arrived_ns")
_ROWS: Callable[[Batchable], int] = attrgetter("rows")

T = TypeVar("T", bound=Batchable)


@dataclass(frozen=True)
class BatchPolicy:
    max_rows: int = 0  # 0 runs every request alone
    preferred_rows: frozenset[int] = frozenset()
    max_delay_ns: int = 0
    max_waste: float | None = None  # for a model that pads


class Batcher(Generic[T]):
    """The oldest request of the lowest rank always leaves first, with whichever later ones have its shapes."""

    def __init__(self, policy: BatchPolicy) -> None:
        self._policy = policy
        self._enough_rows = max(policy.preferred_rows, default=policy.max_rows)
        self._least_preferred = min(policy.preferred_rows, default=policy.max_rows)
        self._groups: dict[Hashable, deque[T]] = {}
        self._alone: deque[T] = deque()
        self.count = 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[T]:
        return itertools.chain(self._alone, *self._groups.values())

    def limit_rows(self, rows: int) -> None:
        if self._policy.max_rows not in (0, rows):
            self._policy = replace(self._policy, max_rows=rows)

    def add(self, item: T) -> None:
        group = self._groups.get(item.shapes) if self._policy.max_rows else self._alone
        if group is None:
            self._groups[item.shapes] = deque((item,))
        elif not group or group[-1].rank <= item.rank:
            group.append(item)
        else:
            bisect.insort(group, item, key=lambda each: each.rank)
        self.count += 1

    def add_alone_and_first(self, item: T) -> None:
        self._alone.appendleft(item)
        self.count += 1

    def remove(self, item: T) -> bool:
        """Say whether the item was still waiting."""
        if item in self._alone:
            self._alone.remove(item)
        elif item in (group := self._groups.get(item.shapes, deque())):
            group.remove(item)
            if not group:
                del self._groups[item.shapes]
        else:
            return False
        self.count -= 1
        return True

    def peek(self, now_ns: int) -> list[T]:
        """Give the next batch, or nothing if it should wait until `due_ns`."""
        if self._alone:
            return [self._alone[0]]
        if not self._groups:
            return []
        group, max_waste = self._first_group(), self._policy.max_waste
        candidates = group if max_waste is None else _near_in_length(group, self._policy.max_rows, max_waste)
        return list(itertools.islice(candidates, self._how_many(candidates, now_ns)))

    def pop(self, batch: list[T]) -> bool:
        """Remove what `peek` has just given, and say whether it leaves behind requests of another shape or length."""
        self.count -= len(batch)
        group = self._alone or self._groups[batch[0].shapes]
        if len(batch) == len(group):
            group.clear()
        else:
            for item in batch:
                group.remove(item)
        if group is self._alone:
            return False
        if group:
            return self._policy.max_waste is not None
        del self._groups[batch[0].shapes]
        return bool(self._groups)

    def take(self, now_ns: int) -> list[T]:
        if batch := self.peek(now_ns):
            self.pop(batch)
        return batch

    def due_ns(self) -> int | None:
        return self._due_ns(self._first_group()) if self._groups else None

    def _due_ns(self, group: Sequence[T]) -> int:
        """By the oldest that a batch could hold, which ranks may have put behind a later arrival."""
        return min(map(_ARRIVAL, itertools.islice(group, self._policy.max_rows))) + self._policy.max_delay_ns

    def _first_group(self) -> deque[T]:
        if len(self._groups) == 1:
            return next(iter(self._groups.values()))
        return min(self._groups.values(), key=lambda group: (group[0].rank, group[0].arrived_ns))

    def _how_many(self, group: Sequence[T], now_ns: int) -> int:
        policy = self._policy
        rows = fitting = preferred = 0
        most = self._least_preferred if self._least_preferred < policy.max_rows else policy.max_rows
        if 1 < len(group) <= most and (total := sum(map(_ROWS, group))) <= most:
            rows, fitting = total, len(group)  # the usual case, without a step for each
            preferred = fitting if rows in policy.preferred_rows else 0
        else:
            for item in group:
                if fitting and rows + item.rows > policy.max_rows:
                    break
                rows += item.rows
                fitting += 1
                if rows in policy.preferred_rows:
                    preferred = fitting
        if policy.max_delay_ns and now_ns >= self._due_ns(group):
            return fitting
        if preferred:
            return preferred
        others_wait = fitting < self.count  # lingering would leave the instance idle in front of them
        return fitting if others_wait or rows >= self._enough_rows or not policy.max_delay_ns else 0


def _near_in_length(group: deque[T], max_rows: int, max_waste: float) -> list[T]:
    """The first, and those nearest to it in length, for as long as padding them all wastes little enough."""
    first, *others = itertools.islice(group, MAX_CANDIDATES)
    chosen, rows, longest, useful = [first], first.rows, first.length, first.rows * first.length
    for item in sorted(others, key=lambda item: (item.rank, abs(item.length - first.length))):
        more_rows, more_useful = rows + item.rows, useful + item.rows * item.length
        if more_rows <= max_rows and more_rows * max(longest, item.length) <= more_useful * (1 + max_waste):
            chosen.append(item)
            rows, longest, useful = more_rows, max(longest, item.length), more_useful
    return chosen

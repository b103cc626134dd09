"""Decides which waiting requests run together, and when. No I/O, and it is told the time."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar


class Batchable(Protocol):
    rows: int
    shapes: Hashable
    arrived_ns: int


T = TypeVar("T", bound=Batchable)


@dataclass(frozen=True)
class BatchPolicy:
    max_rows: int = 0  # 0 runs every request alone
    preferred_rows: frozenset[int] = frozenset()
    max_delay_ns: int = 0


class Batcher(Generic[T]):
    """The oldest request always leaves first, with whichever later ones have its shapes."""

    def __init__(self, policy: BatchPolicy) -> None:
        self._policy = policy
        self._enough_rows = max(policy.preferred_rows, default=policy.max_rows)
        self._groups: dict[Hashable, deque[T]] = {}
        self._alone: deque[T] = deque()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, item: T) -> None:
        if not self._policy.max_rows:
            self._alone.append(item)
        elif (group := self._groups.get(item.shapes)) is not None:
            group.append(item)
        else:
            self._groups[item.shapes] = deque((item,))
        self._count += 1

    def add_alone_and_first(self, item: T) -> None:
        self._alone.appendleft(item)
        self._count += 1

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
        self._count -= 1
        return True

    def take(self, now_ns: int) -> list[T]:
        """Give the next batch, or nothing if it should wait until `due_ns`."""
        if self._alone:
            self._count -= 1
            return [self._alone.popleft()]
        if not self._groups:
            return []
        group = self._oldest_group()
        batch = [group.popleft() for _ in range(self._how_many(group, now_ns))]
        self._count -= len(batch)
        if not group:
            del self._groups[batch[0].shapes]
        return batch

    def due_ns(self) -> int | None:
        return self._oldest_group()[0].arrived_ns + self._policy.max_delay_ns if self._groups else None

    def _oldest_group(self) -> deque[T]:
        return min(self._groups.values(), key=lambda group: group[0].arrived_ns)

    def _how_many(self, group: deque[T], now_ns: int) -> int:
        policy = self._policy
        rows = fitting = preferred = 0
        for item in group:
            if fitting and rows + item.rows > policy.max_rows:
                break
            rows += item.rows
            fitting += 1
            if rows in policy.preferred_rows:
                preferred = fitting
        if policy.max_delay_ns and now_ns - group[0].arrived_ns >= policy.max_delay_ns:
            return fitting
        if preferred:
            return preferred
        others_wait = fitting < self._count  # lingering would leave the instance idle in front of them
        return fitting if others_wait or rows >= self._enough_rows or not policy.max_delay_ns else 0

"""Which sequence has which of an instance's slots, and which of them run next. No I/O, and it is told the time."""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from inferbus_workers.scheduling.batcher import Batchable, Batcher, BatchPolicy

T = TypeVar("T", bound=Batchable)


@dataclass(eq=False)
class Sequence(Generic[T]):
    id: Hashable
    waiting: deque[T] = field(default_factory=deque)
    instance: Hashable | None = None
    running: T | None = None  # the next request waits for it

    @property
    def can_run(self) -> bool:
        """A request has no shapes while its inputs are on their way."""
        return bool(self.waiting) and self.running is None and self.waiting[0].shapes is not None


@dataclass(frozen=True)
class SlotPolicy:
    slots: int  # on each instance
    oldest: BatchPolicy | None = None  # without it, a slot is a fixed place in every batch
    min_use: float = 0  # the share of those places that is worth waiting for
    max_delay_ns: int = 0


class Slots(Generic[T]):
    def __init__(self, policy: SlotPolicy) -> None:
        self._policy = policy
        self._by_instance: dict[Hashable, dict[int, Sequence[T]]] = {}  # by instance and slot
        self._backlog: deque[Sequence[T]] = deque()

    def add(self, sequence: Sequence[T]) -> None:
        self._backlog.append(sequence)

    def remove(self, sequence: Sequence[T]) -> None:
        if sequence.instance is None:
            self._backlog.remove(sequence)
            return
        slots = self._by_instance[sequence.instance]
        del slots[next(slot for slot, assigned in slots.items() if assigned is sequence)]
        if not slots:
            del self._by_instance[sequence.instance]

    def on(self, instance: Hashable) -> list[Sequence[T]]:
        return list(self._by_instance.get(instance, {}).values())

    def assign_backlog(self, instances: Iterable[Hashable]) -> None:
        """The emptiest instance fills first, from its lowest slot, which keeps batches short."""
        taken = {instance: len(self._by_instance.get(instance, ())) for instance in instances} if self._backlog else {}
        while self._backlog and taken and min(taken.values()) < self._policy.slots:
            instance = min(taken, key=taken.__getitem__)
            slots, sequence = self._by_instance.setdefault(instance, {}), self._backlog.popleft()
            slots[next(slot for slot in range(self._policy.slots) if slot not in slots)] = sequence
            sequence.instance = instance
            taken[instance] += 1

    def next_batch(self, instance: Hashable, now_ns: int) -> tuple[list[Sequence[T] | None], int | None]:
        """Give whose first waiting requests should run, or else when to ask again. None is an empty place."""
        slots = self._by_instance.get(instance, {})
        ready = {slot: each for slot, each in slots.items() if each.can_run}
        if not ready:
            return [], None
        oldest_first = sorted(ready.values(), key=lambda sequence: sequence.waiting[0].arrived_ns)
        if self._policy.oldest is not None:
            batcher, owners = Batcher[T](self._policy.oldest), {id(each.waiting[0]): each for each in oldest_first}
            for sequence in oldest_first:
                batcher.add(sequence.waiting[0])
            batch = batcher.peek(now_ns)
            return [owners[id(request)] for request in batch], None if batch else batcher.due_ns()
        first = oldest_first[0].waiting[0]
        alike = {slot: each for slot, each in ready.items() if each.waiting[0].shapes == first.shapes}
        due_ns = first.arrived_ns + self._policy.max_delay_ns
        if len(alike) < self._policy.min_use * self._policy.slots and now_ns < due_ns:
            return [], due_ns
        return [alike.get(slot) for slot in range(max(alike) + 1)], None

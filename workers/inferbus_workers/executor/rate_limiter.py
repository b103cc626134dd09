"""Triton's rate limiter: an instance runs only while the resources that it names are free. It is one worker's."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from inferbus.protocol.protos import Message
from inferbus.system.errors import LoadError, quoted


@dataclass(eq=False)
class Need:
    """One instance's."""

    resources: Counter[str]
    priority: int  # 2 runs half as often as 1
    virtual_time: int = 0  # grows by its priority with each batch; the lowest goes first


class RateLimiter:
    def __init__(self, limits: Mapping[str, int]) -> None:
        """A resource without a limit has as much as its most demanding instance needs."""
        self._given = dict(limits)
        self._limits = Counter(limits)
        self._used = Counter[str]()
        self._waiting: dict[Need, Callable[[], None]] = {}
        self._virtual_time = 0
        self._waking = False

    def need_of(self, group: Message, gpu: int | None = None) -> Need | None:
        """Each GPU has its own of a resource that is not global, under the key NAME:GPU."""
        resources = Counter[str]()
        for resource in group.rate_limiter.resources:
            name, count = resource.name, resource.count
            key = name if gpu is None or getattr(resource, "global") else f"{name}:{gpu}"
            resources[key] = count
            self._limits[key] = self._given.get(key, self._given.get(name, self._limits[key]))
            if count > self._given.get(key, self._given.get(name, count)):
                raise LoadError(f"an instance needs {count} of {quoted(name)}; --rate-limit-resource gives fewer")
        self._limits |= resources
        return Need(resources, max(1, group.rate_limiter.priority)) if resources else None

    def acquire(self, need: Need, retry: Callable[[], None]) -> bool:
        """If the answer is no, `retry` is called when it may have changed."""
        need.virtual_time = max(need.virtual_time, self._virtual_time)  # idling earns no right to crowd the others out
        if self._waking or not self._used + need.resources <= self._limits or self._would_overtake(need):
            self._waiting[need] = retry
            return False
        self._used += need.resources
        self._virtual_time, need.virtual_time = need.virtual_time, need.virtual_time + need.priority
        return True

    def release(self, need: Need) -> None:
        self._used -= need.resources
        if self._waiting and not self._waking:
            self._waking = True  # so that the instance that has just run queues with the others
            asyncio.get_running_loop().call_soon(self._wake)

    def _would_overtake(self, need: Need) -> bool:
        """Small needs that overlap would otherwise never leave enough free for a large one."""
        rivals = (other for other in self._waiting if other is not need and other.resources & need.resources)
        return any(rival.virtual_time <= need.virtual_time for rival in rivals)

    def _wake(self) -> None:
        waiting, self._waiting, self._waking = self._waiting, {}, False
        for need in sorted(waiting, key=lambda need: need.virtual_time):
            waiting[need]()

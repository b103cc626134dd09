"""Adds instances to a model while its queue is backed up, and ends them once they are spare."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable

from inferbus.system.errors import LoadError, quoted
from inferbus_workers.executor.instance_pool import InstancePool

log = logging.getLogger(__name__)

LOOK_EVERY_S = 0.1
RETRY_AFTER_S = 10.0  # once an instance could not be added
GROW_AFTER_S = 1.0
_SHRINK_AT = 0.6  # how busy one instance fewer may be; the gap to 1 keeps the count from swinging


class ScalingPolicy:
    """When a model gains or loses an instance. No I/O, and it is told the time."""

    def __init__(self, least: int, most: int, shrink_after_s: float) -> None:
        self._least = least
        self._most = most
        self._shrink_after_s = shrink_after_s
        self._backed_up_since: float | None = None
        self._busy: deque[tuple[float, int]] = deque()
        self._busy_sum = 0

    def step(self, now: float, count: int, busy: int, waiting: int) -> int:
        """1 to add an instance, -1 to end one, or 0."""
        if not (waiting and busy == count):  # beside an idle instance, requests wait for something else
            self._backed_up_since = None
        elif self._backed_up_since is None:
            self._backed_up_since = now
        if self._backed_up_since is not None and now - self._backed_up_since >= GROW_AFTER_S and count < self._most:
            self._backed_up_since, self._busy_sum = None, 0
            self._busy.clear()
            return 1
        self._busy.append((now, busy))
        self._busy_sum += busy
        if now - self._busy[0][0] < self._shrink_after_s:
            return 0
        mean_busy = self._busy_sum / len(self._busy)
        self._busy_sum -= self._busy.popleft()[1]
        return -1 if count > max(self._least, busy) and mean_busy <= _SHRINK_AT * (count - 1) else 0


async def follow_queue(pool: InstancePool, waiting: Callable[[], int], on_change: Callable[[], None]) -> None:
    placement, fixed, model = pool.placement, len(pool.plans), pool.config.name
    scaling = ScalingPolicy(pool.count, placement.planner.most_instances, placement.parameters.shrink_after_s)
    names, retry_at = (f"{model}_added_{number}" for number in itertools.count()), 0.0
    while True:
        await asyncio.sleep(LOOK_EVERY_S)
        before, now = pool.count, time.monotonic()
        step = scaling.step(now, before, len(pool.instances) - len(pool.idle), waiting())
        if step > 0 and now >= retry_at:
            try:
                if (plan := placement.claim_another(next(names), pool.plans)) is None:
                    raise LoadError("its GPUs have too little memory left")
                await pool.add(plan)
            except (LoadError, OSError) as error:
                log.warning("cannot add an instance to model %s: %s", quoted(model), error)
                retry_at = time.monotonic() + RETRY_AFTER_S
        for plan in reversed(pool.plans[fixed:]) if step < 0 else ():
            if await pool.remove(plan):
                break
        if pool.count != before:
            log.info("model %s now has %d instances", quoted(model), pool.count)
            on_change()

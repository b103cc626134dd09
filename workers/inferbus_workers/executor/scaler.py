"""Adds instances to a model while its queue is backed up, and ends them once they are spare."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable

from inferbus.system.errors import LoadError, quoted
from inferbus_workers.executor.instance_pool import InstancePool
from inferbus_workers.executor.scaling import Scaling

log = logging.getLogger(__name__)

LOOK_EVERY_S = 0.1
RETRY_AFTER_S = 10.0  # once an instance could not be added


async def follow_queue(pool: InstancePool, waiting: Callable[[], int], on_change: Callable[[], None]) -> None:
    placement, fixed, model = pool.placement, len(pool.plans), pool.config.name
    scaling = Scaling(pool.count, placement.planner.most_instances, placement.parameters.shrink_after_s)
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
            pool.on_idle()

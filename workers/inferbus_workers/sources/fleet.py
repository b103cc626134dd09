"""The fleet as a source: a worker follows pushes, and either shares its models or, if it is *bare*, takes others'.

A bare worker is one without a repository.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence

from inferbus.bus.base import ContentStore
from inferbus.registry.base import Registry
from inferbus.registry.fleet_records import FleetRecord
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus_workers.sources.base import CopyOf, ModelArtifact
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.pushed import PushedModels
from inferbus_workers.sources.shared import SharedModels
from inferbus_workers.sources.sharer import Sharer

log = logging.getLogger(__name__)

QUIET_START_S = 3  # a longer wait for the brokers is logged
RESTORE_S = 1  # for the other processes to put their copies back, if Redis has come back empty
OWNER_PATIENCE_S = 30
CHECK_EVERY_S = 1


class FleetSource:
    def __init__(
        self,
        worker_id: str,
        repositories: Sequence[str],
        registry: Registry,
        content: ContentStore,
        cache: ModelCache,
        cloud_identity: bool,
        copy_of: CopyOf,
        tell: Callable[[], None],
    ) -> None:
        """`tell` has `record` announced."""
        self.record = FleetRecord(repositories=list(repositories))
        self.is_bare = not repositories
        self.on_change: list[Callable[[], None]] = []
        self.pushed = PushedModels(registry, content, cache)
        self.shared = SharedModels(self.record, registry, content, cache, cloud_identity, tell)
        self.sharer = Sharer(worker_id, self.record, registry, content, copy_of, tell)
        self._registry, self._content, self._tell = registry, content, tell
        self._recovered, self._had_to_wait = asyncio.Event(), False
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def artifacts(self) -> Mapping[str, ModelArtifact]:
        return {**self.shared.artifacts, **self.pushed.artifacts}

    async def start(self) -> None:
        """Returns once the pushes, rollouts and orders are known. Until then, any model might be the wrong one."""
        self._registry.on_change.append(self._update)
        self._tasks.append(tasks.spawn(self._keep_tidying()))
        if not await tasks.wait_for(self._recovered, QUIET_START_S):
            log.warning("the models wait for Redis and NATS, which say what was pushed, rolled back or unloaded")
            await self._recovered.wait()
        if self._had_to_wait:
            await asyncio.sleep(RESTORE_S)
        self._update()

    def begin_sharing(self, rescan: Callable[[str], Awaitable[None]]) -> None:
        self._tasks.append(tasks.spawn(self.sharer.run(rescan)))

    def report_pushes(self, state: str, problems: dict[str, str]) -> None:
        """Which pushes this worker has acted on, and what went wrong with those on trial."""
        self.record.pushes, self.record.push_problems = state, problems
        self._tell()

    async def wait_for_owners(self) -> None:
        def all_listed() -> bool:
            return all(worker.fleet and worker.fleet.shares is not None for worker in self.shared.owners)

        if self.is_bare:
            await tasks.poll_until(all_listed, OWNER_PATIENCE_S)
            if not self.artifacts:
                log.info("this worker has no repository; it will serve what is pushed, and what other workers have")

    async def stop(self) -> None:
        if self._update in self._registry.on_change:
            self._registry.on_change.remove(self._update)
        await tasks.end_loops(*self._tasks)
        await self._content.close()

    def _update(self) -> None:
        self.pushed.update()
        if self.is_bare:
            self.shared.update()
        self.sharer.wake.set()
        for callback in self.on_change:
            callback()

    async def _keep_tidying(self) -> None:
        while not self._recovered.is_set():
            await tasks.poll_until(lambda: not self._registry.contact.in_doubt, math.inf)
            try:
                await self.pushed.recover()
                self._recovered.set()
            except InferError:  # the bus and the registry report their own outages
                self._had_to_wait = True
                await asyncio.sleep(CHECK_EVERY_S / 4)
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            await self.pushed.end_abandoned_trial()

"""Keeps a worker's models within its memory, by unloading those that have been idle longest."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable

import psutil

from inferbus.system.errors import quoted
from inferbus.system.host import usable_memory_bytes
from inferbus.system.sizes import shown_size
from inferbus_workers.devices.inventory import GpuDevice
from inferbus_workers.fleet.lazy_version import LazyVersion, Role
from inferbus_workers.fleet.placement import NoRoomError
from inferbus_workers.scheduling.version import ServedVersion

log = logging.getLogger(__name__)

HOST_SHARE = 0.8  # of the host's memory, past which idle models are unloaded though no budget is set
ROOM_PATIENCE_S = 60
MIN_IDLE_S = 0.05  # less may be only the gap before the queue's next request


class MemoryBudget:
    def __init__(self, versions: Callable[[], Iterable[ServedVersion]], budget_bytes: int) -> None:
        """Without a budget, no model is refused or kept waiting."""
        self.budget_bytes = budget_bytes
        self._limit_bytes = budget_bytes or int(HOST_SHARE * usable_memory_bytes())
        self._versions = versions
        self._reserved_bytes = 0
        self._turn = asyncio.Lock()

    @property
    def used_bytes(self) -> int:
        return self._reserved_bytes + sum(each.memory_bytes for each in self._loaded())

    @contextlib.asynccontextmanager
    async def room_for(self, size: int) -> AsyncIterator[None]:
        """Set memory aside while a version loads, first come first served. Raises `NoRoomError`."""
        give_up_at = time.monotonic() + ROOM_PATIENCE_S
        async with self._turn:
            while self.used_bytes + size > self._limit_bytes:
                pinned = sum(each.memory_bytes for v in self._versions() if not _may_sleep(v) for each in v.loaded)
                if self.budget_bytes and pinned + size > self.budget_bytes:
                    raise NoRoomError(self._shortage(size, pinned, "models that stay loaded"))
                if await self.evict_one():
                    continue
                if not self.budget_bytes:
                    break
                if time.monotonic() > give_up_at:
                    raise NoRoomError(self._shortage(size, self.used_bytes, f"models busy for {ROOM_PATIENCE_S} s"))
                await asyncio.sleep(0.01)
            self._reserved_bytes += size
        try:
            yield
        finally:
            self._reserved_bytes -= size

    async def evict_one(self, helps: Callable[[ServedVersion], bool] = lambda _: True) -> bool:
        """Unload the least recently used of the idle models, if there is one."""
        idle_before = time.monotonic() - MIN_IDLE_S
        idle = [
            version
            for version in self._versions()
            if isinstance(version, LazyVersion) and version.awake and _may_sleep(version)
            if not version.busy and version.used_at < idle_before and helps(version.awake)
        ]
        if not idle:
            return False
        oldest = min(idle, key=lambda version: version.used_at)
        log.info("unloading model %s to make room", quoted(oldest.config.name))
        await asyncio.shield(oldest.sleep())
        return True

    async def free_gpu(self, device: GpuDevice, _missing_bytes: int) -> bool:
        return await self.evict_one(lambda version: version.config.name in device.memory.by_model())

    async def review(self) -> None:
        """Runtimes grow as they meet larger batches."""
        await self.measure(*self._loaded())
        while self.used_bytes > self._limit_bytes and await self.evict_one():
            pass

    async def measure(self, *versions: ServedVersion) -> None:
        """One that shares its process keeps its estimate."""
        pids = {version: version.pids for version in versions if version.pids and not version.memory_is_stated}
        sizes = await asyncio.to_thread(lambda: [sum(map(_private_bytes, own)) for own in pids.values()])
        for version, size in zip(pids, sizes, strict=True):
            version.note_memory(size or version.memory_bytes)

    def _loaded(self) -> list[ServedVersion]:
        return [each for version in self._versions() for each in version.loaded]

    def _shortage(self, size: int, taken: int, by: str) -> str:
        return (
            f"it needs about {shown_size(size)} of memory, and {by} hold {shown_size(taken)} of the "
            f"{shown_size(self.budget_bytes)} that --model-memory allows; raise that, or add a worker"
        )


def _may_sleep(version: ServedVersion) -> bool:
    return isinstance(version, LazyVersion) and version.role is not Role.KEPT


def _private_bytes(pid: int) -> int:
    """What ending the process would give back. Mapped files are left out, since the kernel can drop those."""
    with contextlib.suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - memory.shared)
    return 0

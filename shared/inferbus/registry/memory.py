"""The registry of `inferbus serve`. Its worker shares the process, so a lease cannot lapse."""

import time
from collections import deque
from collections.abc import Callable

from inferbus.registry.base import tell_all
from inferbus.registry.catalog import Catalog
from inferbus.registry.records import LATEST, WAITING, Counts, WorkerRecord
from inferbus.registry.stamps import Contact


class MemoryRegistry:
    is_read = True
    refusal = ""

    def __init__(self) -> None:
        self.catalog = Catalog()
        self.contact = Contact()
        self.on_change: list[Callable[[], None]] = []
        self._orders: dict[str, str] = {}
        self._files: dict[str, bytes | memoryview] = {}
        self._metrics: dict[str, str] = {}
        self._live: dict[str, WorkerRecord] = {}
        self._departed: list[WorkerRecord] = []
        self._totals: Counts = {}
        self._waiting: dict[str, Counts] = {}
        self._sequences: dict[str, int] = {}
        self._audit: dict[str, deque[str]] = {}
        self._roles: dict[str, tuple[str, float]] = {}

    def follow(self) -> None:
        """The catalog is always current."""

    async def refresh(self) -> None:
        """It is always up to date."""

    async def announce(self, worker: WorkerRecord) -> None:
        self._live[worker.id] = worker
        self._update_catalog()

    async def renew(self, worker_id: str) -> bool:
        return worker_id in self._live

    async def leave(self, worker_id: str) -> None:
        if worker := self._live.pop(worker_id, None):
            self._departed.append(worker)
        self._update_catalog()

    async def add_counts(self, worker_id: str, sequence: int, counts: Counts) -> None:
        if self._sequences.get(worker_id) == sequence:
            return
        self._sequences[worker_id] = sequence
        self._waiting[worker_id] = {counter: value for counter, value in counts.items() if counter.name == WAITING}
        for counter, value in counts.items():
            if counter.name != WAITING:
                total = self._totals.get(counter, 0)
                self._totals[counter] = max(total, value) if counter.name == LATEST else total + value

    async def counts(self) -> Counts:
        counts = dict(self._totals)
        for worker_id in self._live:
            for counter, value in self._waiting.get(worker_id, {}).items():
                counts[counter] = counts.get(counter, 0) + value
        return counts

    async def put_metrics(self, worker_id: str, text: str) -> None:
        self._metrics[worker_id] = text

    async def metrics(self) -> list[str]:
        return [text for worker_id, text in self._metrics.items() if worker_id in self._live]

    async def put_order(self, key: str, text: str | None) -> None:
        self._orders.pop(key, None)
        self._orders.update({key: text} if text else {})
        self._update_catalog()

    def amend_order(self, key: str, text: str) -> None:
        self._orders[key] = text
        self._update_catalog()

    async def put_files(self, key: str, packed: bytes | memoryview) -> None:
        self._files.pop(key, None)
        self._files.update({key: packed} if packed else {})

    async def read_files(self, key: str) -> bytes | memoryview:
        return self._files.get(key, b"")

    async def append_audit(self, kind: str, text: str, kept: int) -> None:
        self._audit.setdefault(kind, deque(maxlen=kept)).append(text)

    async def read_audit(self, kind: str) -> list[str]:
        return list(self._audit.get(kind, ()))

    async def claim(self, role: str, holder: str, for_s: float) -> bool:
        current, until = self._roles.get(role, (holder, 0))
        if current != holder and time.monotonic() < until:
            return False
        self._roles = {name: held for name, held in self._roles.items() if held[1] > time.monotonic()}
        self._roles[role] = holder, time.monotonic() + for_s
        return True

    async def close(self) -> None:
        self._live.clear()

    def _update_catalog(self) -> None:
        self.catalog = Catalog(list(self._live.values()), self._departed, dict(self._orders))
        tell_all(self.on_change)

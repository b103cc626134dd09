"""What a registry promises. tests/shared/registry/test_registry.py holds both implementations to it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from inferbus.registry.catalog import Catalog
from inferbus.registry.records import Counts, WorkerRecord
from inferbus.registry.stamps import Contact

log = logging.getLogger(__name__)

LEASE_S = 6.0
REMEMBER_S = 600.0  # how long a departed worker's models are "unavailable" rather than "unknown"


class Registry(Protocol):
    """A call that cannot reach the store raises `InferError`. The catalog is a local copy, and outlives that."""

    on_change: list[Callable[[], None]]  # called when the catalog has changed
    is_read: bool  # until then, an empty catalog says nothing of the fleet
    contact: Contact
    refusal: str  # why the store refused writes at the last reading, if it did

    @property
    def catalog(self) -> Catalog: ...

    def follow(self) -> None:
        """Keep `catalog` current from now on."""

    async def refresh(self) -> None:
        """Bring `catalog` up to date now."""

    async def announce(self, worker: WorkerRecord) -> None:
        """Store a worker's record, and renew its lease."""

    async def renew(self, worker_id: str) -> bool:
        """Renew a lease. False says that the record is gone, and must be announced again."""

    async def leave(self, worker_id: str) -> None: ...

    async def add_counts(self, worker_id: str, sequence: int, counts: Counts) -> None:
        """Add to the totals. Repeating a worker's last `sequence` adds nothing, so a retry is safe."""

    async def counts(self) -> Counts: ...

    async def put_metrics(self, worker_id: str, text: str) -> None: ...

    async def metrics(self) -> list[str]:
        """What each live worker last put."""

    async def put_order(self, key: str, text: str | None) -> None:
        """Store or remove an entry of `catalog.orders`. This process's catalog has it on return."""

    def amend_order(self, key: str, text: str) -> None:
        """While the store takes no writes: replace an order here, and elsewhere in time, unless a later one exists."""

    async def put_files(self, key: str, packed: bytes | memoryview) -> None:
        """No bytes remove the entry."""

    async def read_files(self, key: str) -> bytes | memoryview: ...

    async def append_audit(self, kind: str, text: str, kept: int) -> None:
        """Add to a list, of which the last `kept` entries stay."""

    async def read_audit(self, kind: str) -> list[str]: ...

    async def claim(self, role: str, holder: str, for_s: float) -> bool:
        """Take or keep a role that only one process may have."""

    async def close(self) -> None: ...


class ScriptRunner(Protocol):
    """For records that a cluster's processes keep beside the registry's, under their own `keys`."""

    async def run(self, script: str, *arguments: str | bytes | int, keys: Sequence[str]) -> Any:
        """Run Lua atomically. Raises `InferError`."""


def tell_all(listeners: Iterable[Callable[[], None]]) -> None:
    for listener in listeners:
        try:
            listener()
        except Exception:  # or the catalog would never be brought up to date again
            log.exception("cannot act on a change in the registry")

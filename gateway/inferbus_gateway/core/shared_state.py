"""What the gateway processes of one server must have in common, and how a process that is alone keeps it.

`multiprocess/` has the other implementation, for `--gateways`.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from inferbus_gateway.access.identity import Permission
from inferbus_gateway.core.regions import Regions
from inferbus_gateway.core.registrations import Registration, SequenceKey
from inferbus_gateway.core.tracing.tracer import Counters, Files

_FIRST_SWEEP = 1024


class ProcessStatus(NamedTuple):
    started: bool
    draining: bool
    problem: str  # why it is not ready, if it is not
    busy: bool  # it drains, and has calls or sequences open


class OpenSequences:
    """The sequences that have passed through this gateway and not ended, which a shutdown lets finish."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._idle_at: dict[SequenceKey, float] = {}  # when its worker will close each
        self._sweep_at = _FIRST_SWEEP

    def __contains__(self, key: SequenceKey) -> bool:
        return self._idle_at.get(key, 0) > self._clock()

    def __bool__(self) -> bool:
        self._sweep()
        return bool(self._idle_at)

    def keep(self, key: SequenceKey, for_s: float) -> None:
        self._idle_at[key] = self._clock() + for_s
        if len(self._idle_at) >= self._sweep_at:
            self._sweep()

    def _sweep(self) -> None:
        now = self._clock()
        self._idle_at = {key: idle_at for key, idle_at in self._idle_at.items() if idle_at > now}
        self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._idle_at))


class SharedState(Protocol):
    all_started: bool
    sequences: OpenSequences  # this process's own
    regions: Mapping[str, Regions]  # by tenant; every tenant has an entry
    trace_counters: Counters
    trace_files: Files | None  # none if this process writes them itself

    async def add_region(self, tenant: str, asked: Registration) -> None:
        """Every process has the region when this returns, or none has."""

    async def drop_regions(self, tenant: str, name: str, kind: str) -> None:
        """No name means all."""

    async def publish_change(self, permission: Permission) -> None:
        """After a control action, so that its caller's next request finds the change in any process."""

    def may_be_open(self, key: SequenceKey) -> bool: ...

    def end_sequence(self, key: SequenceKey) -> None: ...

    def report(self, status: ProcessStatus) -> None: ...

    async def wait_for_others_to_drain(self, timeout_s: float) -> None: ...


class LocalCounters:
    def __init__(self) -> None:
        self._totals = Counter[str]()

    def add(self, name: str, amount: int) -> int:
        self._totals[name] += amount
        return self._totals[name]


class LocalState(SharedState):
    def __init__(self) -> None:
        self.all_started = True
        self.sequences = OpenSequences(time.monotonic)
        self.regions = defaultdict[str, Regions](Regions)
        self.trace_counters = LocalCounters()
        self.trace_files = None

    async def add_region(self, tenant: str, asked: Registration) -> None:
        await self.regions[tenant].register(asked, self.regions[tenant].open(asked))

    async def drop_regions(self, tenant: str, name: str, kind: str) -> None:
        self.regions[tenant].unregister(name, kind)

    async def publish_change(self, permission: Permission) -> None:
        """The process that made it knows of it."""

    def may_be_open(self, key: SequenceKey) -> bool:
        return key in self.sequences

    def end_sequence(self, key: SequenceKey) -> None:
        self.sequences.keep(key, 0)

    def report(self, status: ProcessStatus) -> None:
        """There is nobody to tell."""

    async def wait_for_others_to_drain(self, timeout_s: float) -> None:
        """There are none."""

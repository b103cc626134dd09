"""What all the models of one worker share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from inferbus.bus.base import Bus
from inferbus.transfer.pool import Pool
from inferbus_workers.cache.stores import Store
from inferbus_workers.devices.inventory import Devices
from inferbus_workers.executor.rate_limiter import RateLimiter
from inferbus_workers.executor.services import Services
from inferbus_workers.executor.shared_process import SharedProcesses
from inferbus_workers.telemetry.tracing.tracer import Tracer


@dataclass(frozen=True)
class WorkerContext:
    bus: Bus
    pool: Pool
    services: Services
    cores: int
    completes_configs: bool
    hang_timeout_s: float
    rate_limiter: RateLimiter | None
    cache: Store | None
    on_state_change: Callable[[], None]
    devices: Devices = field(default_factory=Devices)
    shared_processes: SharedProcesses = field(default_factory=dict)
    tracer: Tracer = field(default_factory=Tracer)
    load_timeout_s: float = 0

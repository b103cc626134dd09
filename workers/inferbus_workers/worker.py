"""A worker's life: load what is wanted, serve it, then drain and leave."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from inferbus.bus.base import Bus
from inferbus.protocol.messages import DEFAULT_TIMEOUT_S
from inferbus.registry.base import Registry
from inferbus.system import logs
from inferbus.system.errors import SetupError, quoted
from inferbus.tracing.settings import TraceOptions, TraceSettings
from inferbus.transfer.pool import Pool
from inferbus_workers.cache.stores import Store
from inferbus_workers.devices.inventory import DeviceOptions, Devices
from inferbus_workers.executor.rate_limiter import RateLimiter
from inferbus_workers.executor.services import Services
from inferbus_workers.executor.worker_context import WorkerContext
from inferbus_workers.fleet.idle_policy import IdlePolicy
from inferbus_workers.fleet.memory_budget import MemoryBudget
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.placement import why_unfit
from inferbus_workers.fleet.reporter import LoadingStatus, Reporter
from inferbus_workers.fleet.view import FleetView
from inferbus_workers.instance.frames import Configure
from inferbus_workers.loading.building import LoadOptions, VersionBuilder
from inferbus_workers.loading.control_loop import ControlLoop
from inferbus_workers.loading.desired_state import ControlMode, DesiredState
from inferbus_workers.loading.loader import Loader
from inferbus_workers.loading.reconciler import ModelReconciler
from inferbus_workers.loading.stale_models import StaleModelGuard
from inferbus_workers.scheduling.version import ServedVersion
from inferbus_workers.sources.catalog import SourceOptions, Sources
from inferbus_workers.sources.snapshots import Snapshots
from inferbus_workers.telemetry.gpu_monitor import GpuMonitor
from inferbus_workers.telemetry.tracing.tracer import Tracer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FleetOptions:
    places: bool = False  # models that this host cannot run are left to others
    labels: Mapping[str, str] = field(default_factory=dict)
    memory_bytes: int = 0
    idle_unload_s: float = 0


@dataclass(frozen=True)
class WorkerOptions:
    sources: SourceOptions
    cores: int
    mode: ControlMode = "none"
    poll_s: float = 15
    loading: LoadOptions = field(default_factory=LoadOptions)
    completes_configs: bool = True
    call_timeout_s: float = DEFAULT_TIMEOUT_S  # of the calls that models make
    hang_timeout_s: float = 0
    load_timeout_s: float = 0
    resource_limits: Mapping[str, int] | None = None  # none turns the rate limiter off
    cache: Store | None = None
    summarises_latency: bool = False
    devices: DeviceOptions = field(default_factory=DeviceOptions)
    fleet: FleetOptions = field(default_factory=FleetOptions)
    tracing: TraceOptions = field(default_factory=TraceOptions)


class Worker:
    def __init__(self, bus: Bus, registry: Registry, pool: Pool, options: WorkerOptions) -> None:
        self._options = options
        self._models: dict[str, Model] = {}
        self._started = self._stopping = False
        fleet = options.fleet
        memory_budget = MemoryBudget(self._all_versions, fleet.memory_bytes)
        devices = Devices(options.devices, options.cores, memory_budget.free_gpu)
        self._reporter = reporter = Reporter(
            registry, self._models, self._status, devices, fleet.labels, fleet.memory_bytes, options.summarises_latency
        )
        metrics, announce = reporter.metrics, reporter.note_state_change
        self._snapshots = Snapshots(options.sources.cache)
        self._sources = Sources(options.sources, reporter.id, registry, self._snapshots.copy_of, announce)
        self._desired = desired = DesiredState(options.mode, self._sources, registry)
        self._gpu_monitor = GpuMonitor(devices, metrics, announce)
        self._tracer = Tracer(TraceSettings(registry, options.tracing))
        self._services = Services(bus, registry, metrics, self._takes_calls, self._tracer, options.call_timeout_s)
        context = WorkerContext(
            bus,
            pool,
            self._services,
            options.cores,
            options.completes_configs,
            options.hang_timeout_s,
            None if options.resource_limits is None else RateLimiter(options.resource_limits),
            options.cache,
            announce,
            devices,
            tracer=self._tracer,
            load_timeout_s=options.load_timeout_s,
        )
        view = FleetView(registry, self._reporter.id)
        idle_policy = IdlePolicy(self._models, bus, view, fleet.idle_unload_s)
        builder = VersionBuilder(
            context, options.loading, memory_budget, idle_policy.role_of, registry, lambda: self._started
        )
        unfit = partial(why_unfit, fleet.labels, devices) if fleet.places else None
        self._loader = loader = Loader(
            self._models, context, options.loading, builder, self._snapshots, view, desired, unfit
        )
        new_model = partial(Model, bus=bus, view=view, new_statistics=reporter.new_statistics)
        self._reconciler = reconciler = ModelReconciler(
            self._models, new_model, self._sources, desired, loader, registry, announce
        )
        stale = StaleModelGuard(self._models, view, loader.steps, desired.revision_of, reconciler.is_up_to_date)
        self._loop = ControlLoop(self._models, view, loader, idle_policy, memory_budget, stale, reconciler.rescan)
        self._log_settings = logs.current
        registry.on_change.append(self._pass_log_settings_on)

    async def start(self, names: Sequence[str] | None, exit_on_error: bool) -> None:
        """Load the named models, or all of them."""
        names = await self._reconciler.start(names)
        self._reporter.start()
        self._gpu_monitor.start()
        self._loop.start()
        self._snapshots.start()
        failed = [name for name in names if name not in self._models]
        for name in failed:
            log.error("cannot load model %s: the repository has only %s", quoted(name), quoted(list(self._models)))
        if not (failed and exit_on_error):
            present = [name for name in names if name in self._models]
            for name in present:
                self._models[name].want()
            failed += await self._loader.load(present)
        if exit_on_error and failed:
            raise SetupError(
                f"cannot load {', '.join(map(quoted, failed))}, for the reasons above; "
                "to serve the other models anyway, pass --exit-on-error=false"
            )
        self._reconciler.follow(self._options.poll_s)
        await self._reconciler.caught_up()
        self._started = True
        self._reporter.note_state_change()

    async def stop(self, drain_s: float) -> None:
        self._stopping = True
        await self._reconciler.stop()
        await self._loop.stop()
        await self._loader.cancel()
        try:
            async with asyncio.timeout(drain_s):
                await self._drain()
        except TimeoutError:
            log.warning("stopping with requests or sequences unfinished after %g s", drain_s)
        await self._gpu_monitor.stop()
        await self._reporter.leave()
        await asyncio.gather(*(model.stop() for model in self._models.values()))
        await self._snapshots.close()
        await self._tracer.close()

    async def _drain(self) -> None:
        called = {name for each in self._services.called for name in self._loader.steps.reachable_from(each)}
        depths = {
            model: (name not in called, self._loader.steps.depth_of(name)) for name, model in self._models.items()
        }
        for model in depths:
            model.begin_unloading()
        self._reporter.note_state_change()
        # Ensembles and callers go first, because the requests that they hold still need the others.
        for depth in sorted(set(depths.values()), reverse=True):
            await asyncio.gather(*(model.drain() for model in depths if depths[model] == depth))

    def _status(self) -> LoadingStatus:
        fleet = self._sources.fleet.record if self._sources.fleet and not self._stopping else None
        return LoadingStatus(self._started, self._desired.takes_orders, self._reconciler.outcomes, fleet)

    def _all_versions(self) -> list[ServedVersion]:
        return [version for model in self._models.values() for version in model.all_versions]

    def _takes_calls(self, name: str) -> bool:
        return name in self._models and self._models[name].pulling

    def _pass_log_settings_on(self) -> None:
        if logs.current != self._log_settings:
            self._log_settings = logs.current
            for version in self._all_versions():
                version.tell_instances(Configure(logs.current))

"""All the instances of one model version. It starts them, lends them out, and replaces any that die or hang."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.config.rules import check_config, fill_defaults
from inferbus.protocol.protos import Message
from inferbus.system import tasks
from inferbus.system.errors import LoadError
from inferbus_workers.devices.batch_times import BatchTimes
from inferbus_workers.executor.device_placement import DevicePlacement
from inferbus_workers.executor.device_priority import DevicePriority
from inferbus_workers.executor.instance_handle import InstanceHandle, RanOutOfMemory
from inferbus_workers.executor.plan import ProcessPlan
from inferbus_workers.executor.process import FINALIZE_S, InstanceProcess
from inferbus_workers.executor.rate_limiter import Need
from inferbus_workers.executor.shared_process import SharedInstance
from inferbus_workers.executor.warmup import Sample, read_samples
from inferbus_workers.executor.worker_context import WorkerContext
from inferbus_workers.instance.frames import Frame
from inferbus_workers.parameters.padding import read_padding
from inferbus_workers.parameters.safety import HANG_TIMEOUT, hang_timeout_s
from inferbus_workers.repository.folders import ModelSource

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.1
MAX_BACK_OFF_S = 30.0
HANG_CHECK_S = 0.5


class InstancePool:
    def __init__(
        self,
        source: ModelSource,
        context: WorkerContext,
        on_idle: Callable[[], None],
        on_lost: Callable[[Sequence[InstanceHandle], str], None],
    ) -> None:
        """`on_idle` says that an instance may run now, other than by the end of a batch, which has its own callback.

        `on_lost` is given the instances of a process that has died and will be restarted, and the reason.
        """
        with source.blamed():
            self.placement = DevicePlacement(source, context.devices, context.cores)
            self._hang_timeout_s = hang_timeout_s(source.config, context.hang_timeout_s)
        self.config = self.placement.config
        self.idle: list[InstanceHandle] = []
        self.batch_times = BatchTimes()
        self.plans: list[ProcessPlan] = []  # of the processes that it should have
        self.count = 0
        self.shares_process = self.spans_devices = False
        self._context = context
        self._on_idle = on_idle
        self._on_lost = on_lost
        self._priority = DevicePriority(self.config, context.devices, self.batch_times, on_idle)
        self._hang_check: asyncio.TimerHandle | None = None
        self._needs: dict[InstanceHandle, Need] = {}
        self._serving: dict[InstanceProcess, float] = {}  # since when
        self._back_off_s = 0.0
        self._source = source
        self._samples: list[Sample] = []
        self._processes: set[InstanceProcess] = set()
        self._tasks = tasks.Pending()
        self._last_trouble = ""

    @property
    def instances(self) -> list[InstanceHandle]:
        return [instance for process in self._serving for instance in process.instances]

    @property
    def trouble(self) -> str:
        return "" if self._serving else f"restarting: {self._last_trouble}"

    @property
    def pids(self) -> list[int]:
        return [pid for process in self._processes for pid in process.own_pids]

    async def start(self) -> None:
        """Load every instance, or raise `LoadError` and leave none."""
        while True:
            try:
                async with self._load_limit():
                    await self._start_all()
                return
            except BaseException as raised:
                await self.stop()
                error = raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised
                if not isinstance(error, RanOutOfMemory) or error.gpu is None:
                    raise error from None
            await self.placement.ran_out(self._context.devices.gpus[error.gpu], str(error))

    async def stop(self) -> None:
        serving, self._serving = self._serving, {}
        busy = {process for process in serving if any(instance not in self.idle for instance in process.instances)}
        self.idle.clear()
        self._priority.leave()
        try:
            await tasks.cancel(*self._tasks)
            patience = {p: FINALIZE_S if p in serving and p not in busy else 0 for p in self._processes}
            await asyncio.gather(*(process.stop(patience_s) for process, patience_s in patience.items()))
        finally:
            self.placement.release()

    def acquire(self, instance: InstanceHandle) -> bool:
        """Ask the rate limiter for a batch's resources. If it says no, `on_idle` tells when to ask again."""
        need, limiter = self._needs.get(instance), self._context.rate_limiter
        return need is None or limiter is None or limiter.acquire(need, self._on_idle)

    def take(self, instance: InstanceHandle) -> None:
        """For one batch, once `acquire` has said yes."""
        self.idle.remove(instance)
        if self._hang_check is None and self._hang_timeout_s:
            self._hang_check = asyncio.get_running_loop().call_later(HANG_CHECK_S, self._end_hung_processes)

    def give_back(self, instance: InstanceHandle, alive: bool) -> None:
        if (need := self._needs.get(instance)) and self._context.rate_limiter:
            self._context.rate_limiter.release(need)
        if alive:
            self.idle.append(instance)
        else:
            self._needs.pop(instance, None)

    def tell(self, frame: Frame) -> None:
        for process in self._processes:
            for instance in process.instances[:1]:
                instance.send(frame)

    def keep_running(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Until it ends, or the pool stops."""
        self._tasks.spawn(coroutine)

    async def add(self, plan: ProcessPlan) -> None:
        """Raises `LoadError` or `OSError`."""
        try:
            await self._start_process(plan)
        except BaseException:
            self.placement.release_added(plan)
            raise
        self.placement.follow(self._processes)
        self.placement.added(plan)
        self._follow([*self.plans, plan])

    async def remove(self, plan: ProcessPlan) -> bool:
        """End a process, unless it is in use."""
        process = next((each for each in self._serving if each.plan is plan), None)
        if process is None or any(instance not in self.idle or instance.is_streaming for instance in process.instances):
            return False
        del self._serving[process]
        self._withdraw(process)
        self._follow([other for other in self.plans if other is not plan])
        await process.stop(FINALIZE_S)
        self.placement.release_added(plan)
        return True

    def _follow(self, plans: list[ProcessPlan]) -> None:
        self.plans, self.count = plans, sum(plan.spec.lanes for plan in plans)
        self.shares_process = any(plan.spec.lanes > 1 for plan in plans)

    async def _start_all(self) -> None:
        self._follow(await self.placement.claim())
        self.spans_devices = len({plan.device for plan in self.plans}) > 1 or self.placement.may_add_cpu
        completes, (plan, *others) = self._context.completes_configs, self.plans
        with self._source.blamed():
            for each in self.plans:
                self._needs_of(each)
        first = self._new_process(plan)
        completed = await first.open(completes)
        with self._source.blamed():
            self._adopt(config_from_json(completed) if completes else self.placement.config)
        async with asyncio.TaskGroup() as starting:
            starting.create_task(self._start_opened(first))
            for other in others:
                starting.create_task(self._start_process(other))
        self.placement.follow(self._processes)
        self.placement.loaded()

    @contextlib.asynccontextmanager
    async def _load_limit(self) -> AsyncIterator[None]:
        limit_s = self._context.load_timeout_s
        try:
            async with asyncio.timeout(limit_s or None) as limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise LoadError(
                f"version {self._source.version} did not load and warm up within {limit_s:g} s; "
                "if it is slow and not hung, raise --load-timeout-secs"
            ) from None

    def _adopt(self, config: Message) -> None:
        fill_defaults(config)
        check_config(config)
        read_padding(config_to_json(config))
        self.config, self._samples = config, read_samples(config, self._source.folder)

    def _new_process(self, plan: ProcessPlan) -> InstanceProcess:
        context, uses = self._context, self._priority.uses_for(plan, self.spans_devices)
        handles = [partial(InstanceHandle, plan, use, context.pool, context.services.handle) for use in uses]
        if plan.process_group:
            process: InstanceProcess = SharedInstance(plan, handles, self._exited, context.shared_processes)
        else:
            process = InstanceProcess(plan, handles, self._exited)
        self._processes.add(process)
        return process

    async def _start_process(self, plan: ProcessPlan) -> None:
        process = self._new_process(plan)
        try:
            async with self._load_limit():
                await process.open()
                await self._start_opened(process)
        except BaseException:
            await process.stop(0)
            raise

    async def _start_opened(self, process: InstanceProcess) -> None:
        await process.start(self.config, self._samples)
        if process not in self._processes:
            raise LoadError(self._last_trouble)
        self._enlist(process)

    def _enlist(self, process: InstanceProcess) -> None:
        self._serving[process] = time.monotonic()
        needs = self._needs_of(process.plan)
        self._needs |= {instance: need for instance, need in zip(process.instances, needs, strict=True) if need}
        self._priority.add(process)
        self.idle.extend(process.instances)

    def _withdraw(self, process: InstanceProcess) -> None:
        for instance in set(process.instances).intersection(self.idle):
            self.idle.remove(instance)
            self._needs.pop(instance, None)
        for instance in process.instances:
            instance.device.withdraw()

    def _needs_of(self, plan: ProcessPlan) -> list[Need | None]:
        limiter, gpu = self._context.rate_limiter, plan.device.index if plan.device else None
        planned = plan.instances + plan.instances[: plan.spec.spare_lanes]
        return [limiter.need_of(instance.group, gpu) if limiter else None for instance in planned]

    def _end_hung_processes(self) -> None:
        for process in self._serving:
            if any(instance.silent_s() > self._hang_timeout_s for instance in process.instances):
                limits = f"--hang-timeout-secs, or the parameter {HANG_TIMEOUT}"
                process.kill(
                    f"was ended as hung, after {self._hang_timeout_s:g} s in one batch (the limit is {limits})"
                )
        self._hang_check = None
        if len(self.idle) < len(self.instances):
            self._hang_check = asyncio.get_running_loop().call_later(HANG_CHECK_S, self._end_hung_processes)

    def _exited(self, process: InstanceProcess, reason: str) -> None:
        self._processes.discard(process)
        self._last_trouble = reason
        if (since := self._serving.pop(process, None)) is None:
            return
        log.error("%s; starting another", reason)
        # One that a request killed comes back at once, or bad requests could keep a model down for everyone.
        by_itself = set(process.instances) <= set(self.idle) and time.monotonic() - since < MAX_BACK_OFF_S
        self._back_off_s = min(max(2 * self._back_off_s, FIRST_BACK_OFF_S), MAX_BACK_OFF_S) if by_itself else 0
        self._withdraw(process)
        self._on_lost(process.instances, reason)
        self._context.on_state_change()
        self.keep_running(self._restart(process.plan, lived_s=time.monotonic() - since))

    async def _restart(self, plan: ProcessPlan, lived_s: float) -> None:
        back_off_s = FIRST_BACK_OFF_S
        await asyncio.sleep(max(back_off_s, self._back_off_s) - lived_s)
        while True:
            try:
                await self._start_process(plan)
                break
            except (LoadError, OSError) as error:
                self._last_trouble = str(error)
                log.error("cannot restart %s: %s", plan.spec.instance_name, error)
                self._context.on_state_change()
                await asyncio.sleep(back_off_s := min(back_off_s * 2, MAX_BACK_OFF_S))
        self.placement.follow(self._processes)
        self._context.on_state_change()
        self._on_idle()

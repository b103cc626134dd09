"""All the instances of one model version. It starts them, replaces any that die, and adds more where it may."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any

from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.config.rules import check_config, fill_defaults
from inferbus.protocol.protos import Message
from inferbus.system import tasks
from inferbus.system.errors import LoadError
from inferbus_workers.executor.device_placement import DevicePlacement
from inferbus_workers.executor.instance_handle import InstanceHandle, RanOutOfMemory
from inferbus_workers.executor.plan import ProcessPlan
from inferbus_workers.executor.process import FINALIZE_S, InstanceProcess
from inferbus_workers.executor.roster import Roster
from inferbus_workers.executor.shared_process import SharedInstance
from inferbus_workers.executor.warmup import Sample, read_samples
from inferbus_workers.executor.worker_context import WorkerContext
from inferbus_workers.instance.frames import Frame
from inferbus_workers.parameters.padding import read_padding
from inferbus_workers.parameters.safety import hang_timeout_s
from inferbus_workers.repository.folders import ModelSource

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.1
MAX_BACK_OFF_S = 30.0


class InstancePool(Roster):
    def __init__(self, source: ModelSource, context: WorkerContext) -> None:
        self.on_restart: Callable[[], None] = lambda: None
        self.on_lost: Callable[[InstanceHandle, str], None] = lambda _instance, _reason: None
        with source.blamed():
            self.placement = DevicePlacement(source, context.devices, context.cores)
            hung_after_s = hang_timeout_s(source.config, context.hang_timeout_s)
        self.config = self.placement.config
        super().__init__(self.config, context, hung_after_s)
        self.plans: list[ProcessPlan] = []  # of the processes that it should have
        self.count = 0
        self.shares_process = False
        self._back_off_s = 0.0
        self._source = source
        self._samples: list[Sample] = []
        self._processes: set[InstanceProcess] = set()
        self._tasks = tasks.Pending()
        self._last_trouble = ""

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
        self.priority.leave()
        try:
            await tasks.cancel(*self._tasks)
            patience = {p: FINALIZE_S if p in serving and p not in busy else 0 for p in self._processes}
            await asyncio.gather(*(process.stop(patience_s) for process, patience_s in patience.items()))
        finally:
            self.placement.release()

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
        if process is None or any(instance not in self.idle or instance.streams for instance in process.instances):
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
        self.priority.spans_devices = len({plan.device for plan in self.plans}) > 1 or self.placement.may_add_cpu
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
        new_instance = partial(InstanceHandle, self._context.pool, self._context.services.handle)
        if plan.process_group:
            process: InstanceProcess = SharedInstance(plan, new_instance, self._exited, self._context.shared_processes)
        else:
            process = InstanceProcess(plan, new_instance, self._exited)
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

    def _exited(self, process: InstanceProcess, reason: str) -> None:
        self._processes.discard(process)
        self._last_trouble = reason
        if (since := self._serving.pop(process, None)) is None:
            return
        log.error("%s; starting another", reason)
        self.on_restart()
        # One that a request killed comes back at once, or bad requests could keep a model down for everyone.
        by_itself = (
            all(instance in self.idle for instance in process.instances) and time.monotonic() - since < MAX_BACK_OFF_S
        )
        self._back_off_s = min(max(2 * self._back_off_s, FIRST_BACK_OFF_S), MAX_BACK_OFF_S) if by_itself else 0
        self._withdraw(process)
        for instance in process.instances:
            self.on_lost(instance, reason)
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
        self.on_idle()

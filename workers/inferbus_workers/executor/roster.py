"""Which of a model version's instances may take a batch. It lends them out, and ends any that hangs in one."""

import asyncio
import time
from collections.abc import Callable

from inferbus.protocol.protos import Message
from inferbus_workers.devices.batch_times import BatchTimes
from inferbus_workers.executor.device_priority import DevicePriority
from inferbus_workers.executor.instance_handle import InstanceHandle
from inferbus_workers.executor.plan import ProcessPlan
from inferbus_workers.executor.process import InstanceProcess
from inferbus_workers.executor.rate_limiter import Need
from inferbus_workers.executor.worker_context import WorkerContext
from inferbus_workers.parameters.safety import HANG_TIMEOUT

HANG_CHECK_S = 0.5


class Roster:
    def __init__(self, config: Message, context: WorkerContext, hang_timeout_s: float) -> None:
        self.idle: list[InstanceHandle] = []
        self.batch_times = BatchTimes()
        self.on_idle: Callable[[], None] = lambda: None  # when an instance may run; a batch has its own callback
        self.priority = DevicePriority(config, context.devices, self.batch_times, lambda: self.on_idle())
        self._context = context
        self._hang_timeout_s = hang_timeout_s
        self._hang_check: asyncio.TimerHandle | None = None
        self._needs: dict[InstanceHandle, Need] = {}
        self._serving: dict[InstanceProcess, float] = {}  # since when

    @property
    def instances(self) -> list[InstanceHandle]:
        return [instance for process in self._serving for instance in process.instances]

    def reserve(self, instance: InstanceHandle, rows: int = 1, background: bool = False) -> bool:
        """Take an idle instance for a batch. If it is not its turn, `on_idle` tells when to ask again."""
        if (background or instance.device_scheduler.ranked) and not self.priority.may_start(instance, background, rows):
            return False
        need, limiter = self._needs.get(instance), self._context.rate_limiter
        if need and limiter and not limiter.acquire(need, self.on_idle):
            return False
        self.idle.remove(instance)
        if self._hang_check is None and self._hang_timeout_s:
            self._hang_check = asyncio.get_running_loop().call_later(HANG_CHECK_S, self._end_hung_processes)
        return True

    def give_back(self, instance: InstanceHandle, alive: bool) -> None:
        if (need := self._needs.get(instance)) and self._context.rate_limiter:
            self._context.rate_limiter.release(need)
        if alive:
            self.idle.append(instance)
        else:
            self._needs.pop(instance, None)

    def _enlist(self, process: InstanceProcess) -> None:
        self._serving[process] = time.monotonic()
        needs = self._needs_of(process.plan)
        self._needs |= {instance: need for instance, need in zip(process.instances, needs, strict=True) if need}
        self.priority.add(process)
        self.idle.extend(process.instances)

    def _withdraw(self, process: InstanceProcess) -> None:
        for instance in set(process.instances).intersection(self.idle):
            self.idle.remove(instance)
            self._needs.pop(instance, None)
        self.priority.remove(process)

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
        later = asyncio.get_running_loop().call_later
        self._hang_check = (
            later(HANG_CHECK_S, self._end_hung_processes) if len(self.idle) < len(self.instances) else None
        )

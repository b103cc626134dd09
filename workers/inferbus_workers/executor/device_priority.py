"""A model version's shares of its devices, and its processes' niceness. `DeviceScheduler` decides."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from inferbus.protocol.protos import Message, model_config_pb2
from inferbus_workers.devices.batch_times import BatchTimes
from inferbus_workers.devices.inventory import Devices
from inferbus_workers.devices.scheduler import DeviceScheduler, DeviceShare, DeviceUse, Level
from inferbus_workers.executor.plan import ProcessPlan
from inferbus_workers.executor.process import InstanceProcess
from inferbus_workers.parameters.devices import read_device_parameters

_POLICY = model_config_pb2.ModelOptimizationPolicy
_NICENESS = {Level.DEFAULT: 12, Level.MIN: 19}


class DevicePriority:
    def __init__(self, config: Message, devices: Devices, times: BatchTimes, retry: Callable[[], None]) -> None:
        self._config = config
        self._devices = devices
        self._times = times
        self._retry = retry
        self._rank = _rank_of(config)
        self._shares: dict[DeviceScheduler, DeviceShare] = {}

    def uses_for(self, plan: ProcessPlan, spans_devices: bool) -> list[DeviceUse]:
        """One for each of a new process's instances."""
        scheduler = plan.device.scheduler if plan.device else self._devices.cpu_scheduler
        if (share := self._shares.get(scheduler)) is None:
            times = BatchTimes() if spans_devices else self._times
            delay_s = self._config.dynamic_batching.max_queue_delay_microseconds / 1e6
            share = self._shares[scheduler] = DeviceShare(self._config.name, self._rank, times, self._retry, delay_s)
        uses: list[DeviceUse] = []
        peers = uses if plan.spec.spare_lanes else ()
        uses += [DeviceUse(scheduler, share, self._times, peers) for _ in range(plan.spec.lanes)]
        return uses

    def add(self, process: InstanceProcess) -> None:
        for instance in process.instances:
            instance.device.join(time.monotonic(), process.own_pids)
        if process.plan.device is None:
            _yield_cores(self._devices.cpu_scheduler)

    def leave(self) -> None:
        while self._shares:
            scheduler, share = self._shares.popitem()
            scheduler.remove(share)
            asyncio.get_running_loop().call_soon(scheduler.retry_held)


def _rank_of(config: Message) -> tuple[Level, float]:
    target_s, priority = read_device_parameters(config).latency_target_s, config.optimization.priority
    if priority == _POLICY.PRIORITY_MAX:
        return Level.MAX, target_s
    if target_s:
        return Level.TARGETED, target_s
    return Level.MIN if priority == _POLICY.PRIORITY_MIN else Level.DEFAULT, 0


def _yield_cores(scheduler: DeviceScheduler) -> None:
    """Unlike a GPU, cores can be taken from a running batch, by the kernel."""
    for share in scheduler.yielding_shares():
        if niceness := _NICENESS.get(share.rank[0]):
            for pid in {pid for instance in share.instances for pid in instance.pids}:
                _renice(pid, os.getpriority(os.PRIO_PROCESS, 0) + niceness)


def _renice(pid: int, niceness: int) -> None:
    with contextlib.suppress(OSError):  # it has ended
        for thread in Path(f"/proc/{pid}/task").iterdir():  # on Linux each has its own, and new ones inherit theirs
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)

"""A model version's shares of its devices. It has the timer and sets niceness; `DeviceScheduler` decides."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from inferbus.protocol.protos import Message, model_config_pb2
from inferbus_workers.devices.batch_times import BatchTimes
from inferbus_workers.devices.inventory import Devices
from inferbus_workers.devices.scheduler import DeviceScheduler, DeviceShare, Level
from inferbus_workers.executor.instance_handle import InstanceHandle
from inferbus_workers.executor.process import InstanceProcess
from inferbus_workers.parameters.devices import read_device_parameters

_POLICY = model_config_pb2.ModelOptimizationPolicy
_TRIAL_BATCHES = 16  # enough to outweigh a slow first one
_NICENESS = {Level.DEFAULT: 12, Level.MIN: 19}


class DevicePriority:
    def __init__(self, config: Message, devices: Devices, times: BatchTimes, retry: Callable[[], None]) -> None:
        self.spans_devices = False  # set it before the first process is added
        self._config = config
        self._devices = devices
        self._times = times
        self._retry = retry
        self._rank = _rank_of(config)
        self._shares: dict[DeviceScheduler, DeviceShare] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, process: InstanceProcess) -> None:
        """Call this after warm-up, whose batches are slow."""
        device = process.plan.device
        scheduler = device.scheduler if device else self._devices.cpu_scheduler
        if (share := self._shares.get(scheduler)) is None:
            times = BatchTimes() if self.spans_devices else self._times
            delay_s = self._config.dynamic_batching.max_queue_delay_microseconds / 1e6
            share = self._shares[scheduler] = DeviceShare(self._config.name, self._rank, times, self._retry, delay_s)
            scheduler.add(share)
        for instance in process.instances:
            share.runners.append(instance)
            instance.device_scheduler, instance.observers = (
                scheduler,
                [times.observe for times in {self._times, share.times}],
            )
            if self._rank[1]:
                instance.observers.append(share.observe)
            if self._rank[0] < Level.DEFAULT:  # so that its very first request is protected too
                instance.live_at = time.monotonic()
        if device is None:
            share.pids += process.own_pids
            _yield_cores(scheduler)

    def remove(self, process: InstanceProcess) -> None:
        for instance in process.instances:
            if share := self._shares.get(instance.device_scheduler):
                share.runners.remove(instance)
                share.pids = [pid for pid in share.pids if pid not in process.own_pids]

    def leave(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        while self._shares:
            scheduler, share = self._shares.popitem()
            scheduler.remove(share)
            asyncio.get_running_loop().call_soon(scheduler.retry_held)

    def most_rows(self, instance: InstanceHandle, background: bool, rows: int) -> int:
        share = self._shares.get(instance.device_scheduler)
        return instance.device_scheduler.most_rows(share, background, rows, time.monotonic()) if share else rows

    def may_start(self, instance: InstanceHandle, background: bool, rows: int) -> bool:
        """If not, `retry` is called when that may have changed."""
        share = self._shares.get(instance.device_scheduler)
        if share is None or not (wait_s := instance.device_scheduler.ask(share, background, rows, time.monotonic())):
            return True
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(wait_s, self._retry)
        return False

    def quickest_first(self, idle: list[InstanceHandle]) -> list[InstanceHandle]:
        """By when a row would be done on each, if those before it had one too. An unknown device is worth a try."""
        sharers = {
            scheduler: sum(runner.occupies for runner in share.runners) for scheduler, share in self._shares.items()
        }
        done_in_s = {}
        for instance in idle:
            if share := self._shares.get(instance.device_scheduler):
                sharers[instance.device_scheduler] += 1
                known_s = share.times.seconds_for(1) if share.times.batches > _TRIAL_BATCHES else None
                done_in_s[instance] = sharers[instance.device_scheduler] * (known_s or 1e-9)
        return sorted(done_in_s, key=done_in_s.__getitem__)


def _rank_of(config: Message) -> tuple[Level, float]:
    target_s, priority = read_device_parameters(config).latency_target_s, config.optimization.priority
    if priority == _POLICY.PRIORITY_MAX:
        return Level.MAX, target_s
    if target_s:
        return Level.TARGETED, target_s
    return Level.MIN if priority == _POLICY.PRIORITY_MIN else Level.DEFAULT, 0


def _yield_cores(scheduler: DeviceScheduler) -> None:
    """Unlike a GPU, cores can be taken from a running batch, by the kernel.

    Only root may undo this, so a level that has yielded once goes on doing so, and its models stay equals.
    """
    top = min(share.rank[0] for share in scheduler.shares)
    scheduler.yielding |= {share.rank[0] for share in scheduler.shares if scheduler.ranked and share.rank[0] > top}
    for share in scheduler.shares:
        if share.rank[0] in scheduler.yielding and share.rank[0] in _NICENESS:
            for pid in share.pids:
                _renice(pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS[share.rank[0]])


def _renice(pid: int, niceness: int) -> None:
    with contextlib.suppress(OSError):  # it has ended
        for thread in Path(f"/proc/{pid}/task").iterdir():  # on Linux each has its own, and new ones inherit theirs
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)

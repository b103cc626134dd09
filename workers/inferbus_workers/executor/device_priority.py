"""A model version's seats on its devices. This owns the timer and the processes' priorities; `Turns` decides."""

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
        self._seats: dict[DeviceScheduler, DeviceShare] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, process: InstanceProcess) -> None:
        """Call this after warm-up, whose batches are slow."""
        device = process.plan.device
        turns = device.turns if device else self._devices.cpu_turns
        if (seat := self._seats.get(turns)) is None:
            times = BatchTimes() if self.spans_devices else self._times
            delay_s = self._config.dynamic_batching.max_queue_delay_microseconds / 1e6
            seat = self._seats[turns] = DeviceShare(self._config.name, self._rank, times, self._retry, delay_s)
            turns.add(seat)
        for lane in process.lanes:
            seat.runners.append(lane)
            lane.turns, lane.observers = turns, [times.observe for times in {self._times, seat.times}]
            if self._rank[1]:
                lane.observers.append(seat.observe)
            if self._rank[0] < Level.DEFAULT:  # so that its very first request is protected too
                lane.live_at = time.monotonic()
        if device is None:
            seat.pids += process.own_pids
            _yield_cores(turns)

    def remove(self, process: InstanceProcess) -> None:
        for lane in process.lanes:
            if seat := self._seats.get(lane.turns):
                seat.runners.remove(lane)
                seat.pids = [pid for pid in seat.pids if pid not in process.own_pids]

    def leave(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        while self._seats:
            turns, seat = self._seats.popitem()
            turns.remove(seat)
            asyncio.get_running_loop().call_soon(turns.retry_held)

    def most_rows(self, lane: InstanceHandle, background: bool, rows: int) -> int:
        seat = self._seats.get(lane.turns)
        return lane.turns.most_rows(seat, background, rows, time.monotonic()) if seat else rows

    def may_start(self, lane: InstanceHandle, background: bool, rows: int) -> bool:
        """If not, `retry` is called when that may have changed."""
        seat = self._seats.get(lane.turns)
        if seat is None or not (wait_s := lane.turns.ask(seat, background, rows, time.monotonic())):
            return True
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(wait_s, self._retry)
        return False

    def quickest_first(self, idle: list[InstanceHandle]) -> list[InstanceHandle]:
        """By when a row would be done on each, if those before it had one too. An unknown device is worth a try."""
        sharers = {turns: sum(runner.occupies for runner in seat.runners) for turns, seat in self._seats.items()}
        done_in_s = {}
        for lane in idle:
            if seat := self._seats.get(lane.turns):
                sharers[lane.turns] += 1
                known_s = seat.times.seconds_for(1) if seat.times.batches > _TRIAL_BATCHES else None
                done_in_s[lane] = sharers[lane.turns] * (known_s or 1e-9)
        return sorted(done_in_s, key=done_in_s.__getitem__)


def _rank_of(config: Message) -> tuple[Level, float]:
    target_s, priority = read_device_parameters(config).latency_target_s, config.optimization.priority
    if priority == _POLICY.PRIORITY_MAX:
        return Level.MAX, target_s
    if target_s:
        return Level.TARGETED, target_s
    return Level.MIN if priority == _POLICY.PRIORITY_MIN else Level.DEFAULT, 0


def _yield_cores(turns: DeviceScheduler) -> None:
    """Unlike a GPU, cores can be taken from a running batch, by the kernel.

    Only root may undo this, so a level that has yielded once goes on doing so, and its models stay equals.
    """
    top = min(seat.rank[0] for seat in turns.seats)
    turns.yielding |= {seat.rank[0] for seat in turns.seats if turns.ranked and seat.rank[0] > top}
    for seat in turns.seats:
        if seat.rank[0] in turns.yielding and seat.rank[0] in _NICENESS:
            for pid in seat.pids:
                _renice(pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS[seat.rank[0]])


def _renice(pid: int, niceness: int) -> None:
    with contextlib.suppress(OSError):  # it has ended
        for thread in Path(f"/proc/{pid}/task").iterdir():  # on Linux each has its own, and new ones inherit theirs
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)

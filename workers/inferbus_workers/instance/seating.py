"""A model version's seats on its devices. This owns the timer and the processes' priorities; `Turns` decides."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from inferbus.protos import Message, model_config_pb2
from inferbus_workers.batch_times import BatchTimes
from inferbus_workers.devices.inventory import Devices
from inferbus_workers.devices.parameters import read_device_parameters
from inferbus_workers.devices.turns import Level, Seat, Turns
from inferbus_workers.instance.lane import Lane
from inferbus_workers.instance.process import InstanceProcess

_POLICY = model_config_pb2.ModelOptimizationPolicy
_NICENESS = {Level.DEFAULT: 12, Level.MIN: 19}


class Seating:
    def __init__(self, config: Message, devices: Devices, times: BatchTimes, retry: Callable[[], None]) -> None:
        self.spans_devices = False
        self._config = config
        self._devices = devices
        self._times = times
        self._retry = retry
        self._rank = _rank_of(config)
        self._seats: dict[Turns, Seat] = {}
        self._places: dict[Lane, tuple[Turns, Seat]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, process: InstanceProcess) -> None:
        """Call this after warm-up, whose batches are slow."""
        device = process.plan.device
        turns = device.turns if device else self._devices.cpu_turns
        if (seat := self._seats.get(turns)) is None:
            delay_s = self._config.dynamic_batching.max_queue_delay_microseconds / 1e6
            seat = self._seats[turns] = Seat(self._config.name, self._rank, BatchTimes(), self._retry, delay_s)
            turns.add(seat)
        self.spans_devices = len(self._seats) > 1
        for lane in process.lanes:
            seat.runners.append(lane)
            self._places[lane] = turns, seat
            lane.live_at = time.monotonic()
            lane.observers = [self._times.observe, seat.times.observe] + ([seat.observe] if self._rank[1] else [])
            lane.on_free = partial(_retry_soon, turns)
        if device is None:
            seat.pids += process.own_pids
            _yield_cores(turns)

    def remove(self, process: InstanceProcess) -> None:
        for lane in process.lanes:
            if place := self._places.pop(lane, None):
                turns, seat = place
                seat.runners.remove(lane)
                seat.pids = [pid for pid in seat.pids if pid not in process.own_pids]
                _retry_soon(turns)

    def leave(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._places.clear()
        while self._seats:
            turns, seat = self._seats.popitem()
            turns.remove(seat)
            _retry_soon(turns)

    def most_rows(self, lane: Lane, background: bool, rows: int) -> int:
        turns, seat = self._places[lane]
        return turns.most_rows(seat, background, rows, time.monotonic()) if turns.ranked or background else rows

    def is_contested(self, lane: Lane) -> bool:
        return self._places[lane][0].ranked

    def may_start(self, lane: Lane, background: bool, rows: int) -> bool:
        """If not, `retry` is called when that may have changed."""
        turns, seat = self._places[lane]
        if not (turns.ranked or background) or not (wait_s := turns.ask(seat, background, rows, time.monotonic())):
            return True
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(wait_s, self._retry)
        return False

    def expected_s(self, lane: Lane) -> float:
        """Until a row that starts here now is done. A device that is little known is worth a try."""
        _, seat = self._places[lane]
        sharers = 1 + sum(runner.occupies for runner in seat.runners)
        return sharers * (seat.times.seconds_for(1) or 1e-6)


def _rank_of(config: Message) -> tuple[Level, float]:
    target_s, priority = read_device_parameters(config).latency_target_s, config.optimization.priority
    if priority == _POLICY.PRIORITY_MAX:
        return Level.MAX, target_s
    if target_s:
        return Level.TARGETED, target_s
    return Level.MIN if priority == _POLICY.PRIORITY_MIN else Level.DEFAULT, 0


def _retry_soon(turns: Turns) -> None:
    """Not at once: the model whose batch has just ended may have another."""
    if turns.held:
        asyncio.get_running_loop().call_soon(turns.retry_held)


def _yield_cores(turns: Turns) -> None:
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

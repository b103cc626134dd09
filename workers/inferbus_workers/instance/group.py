"""All the instances of one model version. It starts them, and replaces any that die."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable
from functools import partial

from inferbus import tasks
from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.config.rules import check_config, fill_defaults
from inferbus.errors import LoadError
from inferbus.protos import Message, model_config_pb2
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.catalog import BACKENDS, model_file
from inferbus_workers.batch_times import BatchTimes
from inferbus_workers.facilities import Facilities
from inferbus_workers.instance.frames import Frame
from inferbus_workers.instance.lane import Lane
from inferbus_workers.instance.process import FINALIZE_S, InstanceProcess
from inferbus_workers.instance.warmup import Sample, read_samples, warm_up
from inferbus_workers.padding import read_padding
from inferbus_workers.rate_limiter import Need
from inferbus_workers.repository import ModelSource
from inferbus_workers.safety import HANG_TIMEOUT, hang_timeout_s

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.1
MAX_BACK_OFF_S = 30.0
HANG_CHECK_S = 0.5


class InstanceGroup:
    def __init__(self, source: ModelSource, facilities: Facilities) -> None:
        self.config = source.config
        self.idle: list[Lane] = []
        self.batch_times = BatchTimes()
        self.on_idle: Callable[[], None] = lambda: None  # when an instance may run; a batch has its own callback
        self.on_lost: Callable[[Lane, str], None] = lambda _lane, _reason: None
        instances, limiter = _instances(source.config), facilities.rate_limiter
        with source.blamed():
            self._specs = _plan_processes(source, instances, facilities.cores)
            self._needs = {name: limiter.need_of(group) if limiter else None for name, group in instances.items()}
            self._hang_timeout_s = hang_timeout_s(source.config, facilities.hang_timeout_s)
        self.count = len(instances)
        self.shares_process = self._specs[0].lanes > 1
        self._hang_check: asyncio.TimerHandle | None = None
        self._back_off_s = 0.0
        self._source = source
        self._facilities = facilities
        self._samples: list[Sample] = []
        self._lane_needs: dict[Lane, Need] = {}
        self._processes: set[InstanceProcess] = set()
        self._serving: dict[InstanceProcess, float] = {}  # since when
        self._restarts: set[asyncio.Task[None]] = set()
        self._last_trouble = ""

    @property
    def trouble(self) -> str:
        return "" if self._serving else f"restarting: {self._last_trouble}"

    @property
    def lanes(self) -> list[Lane]:
        return [lane for process in self._serving for lane in process.lanes]

    async def start(self) -> None:
        """Load every instance, or raise `LoadError` and leave none."""
        try:
            completes = self._facilities.completes_configs
            first = self._new_process(dataclasses.replace(self._specs[0], completes_config=completes))
            completed = await first.open()
            with self._source.blamed():
                self._adopt(config_from_json(completed) if completes else self.config)
            async with asyncio.TaskGroup() as starting:
                starting.create_task(self._start_opened(first))
                for spec in self._specs[1:]:
                    starting.create_task(self._start_process(spec))
        except BaseException as error:
            await self.stop()
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None

    async def stop(self) -> None:
        serving, self._serving = self._serving, {}
        busy = {process for process in serving if any(lane not in self.idle for lane in process.lanes)}
        self.idle.clear()
        await tasks.cancel(*self._restarts)
        await asyncio.gather(*(p.stop(FINALIZE_S if p in serving and p not in busy else 0) for p in self._processes))

    def reserve(self, lane: Lane) -> bool:
        """Take an idle instance for a batch. If the rate limiter says no, `on_idle` tells when to ask again."""
        need, limiter = self._lane_needs.get(lane), self._facilities.rate_limiter
        if need and limiter and not limiter.acquire(need, self.on_idle):
            return False
        self.idle.remove(lane)
        if self._hang_check is None and self._hang_timeout_s:
            self._hang_check = asyncio.get_running_loop().call_later(HANG_CHECK_S, self._end_hung_processes)
        return True

    def give_back(self, lane: Lane, alive: bool) -> None:
        if (need := self._lane_needs.get(lane)) and self._facilities.rate_limiter:
            self._facilities.rate_limiter.release(need)
        if alive:
            self.idle.append(lane)
        else:
            self._lane_needs.pop(lane, None)

    def tell(self, frame: Frame) -> None:
        for process in self._processes:
            for lane in process.lanes[:1]:
                lane.send(frame)

    def _end_hung_processes(self) -> None:
        for process in self._serving:
            if any(lane.silent_s() > self._hang_timeout_s for lane in process.lanes):
                limits = f"--hang-timeout-secs, or the parameter {HANG_TIMEOUT}"
                process.kill(
                    f"was ended as hung, after {self._hang_timeout_s:g} s in one batch (the limit is {limits})"
                )
        later = asyncio.get_running_loop().call_later
        self._hang_check = later(HANG_CHECK_S, self._end_hung_processes) if len(self.idle) < len(self.lanes) else None

    def _adopt(self, config: Message) -> None:
        fill_defaults(config)
        check_config(config)
        read_padding(config_to_json(config))
        self.config, self._samples = config, read_samples(config, self._source.folder)

    def _new_process(self, spec: ModelSpec) -> InstanceProcess:
        new_lane = partial(Lane, self._facilities.pool, self._facilities.services.handle)
        self._processes.add(process := InstanceProcess(spec, new_lane, self._exited))
        return process

    async def _start_process(self, spec: ModelSpec) -> None:
        process = self._new_process(dataclasses.replace(spec, completes_config=False))
        try:
            await process.open()
            await self._start_opened(process)
        except BaseException:
            await process.stop(0)
            raise

    async def _start_opened(self, process: InstanceProcess) -> None:
        await process.start(config_to_json(self.config))
        for lane in process.lanes:
            for sample in self._samples:
                await warm_up(lane, self.config, sample)
        if process not in self._processes:
            raise LoadError(self._last_trouble)
        self._serving[process] = time.monotonic()
        for lane in process.lanes:  # only now, since warm-up batches are slow
            lane.times = self.batch_times
        needs = self._needs.values() if process.spec.lanes > 1 else [self._needs[process.spec.instance_name]]
        self._lane_needs |= {lane: need for lane, need in zip(process.lanes, needs, strict=True) if need}
        self.idle.extend(process.lanes)

    def _exited(self, process: InstanceProcess, reason: str) -> None:
        self._processes.discard(process)
        self._last_trouble = reason
        if (since := self._serving.pop(process, None)) is None:
            return
        log.error("%s; starting another", reason)
        # One that a request killed comes back at once, or bad requests could keep a model down for everyone.
        by_itself = all(lane in self.idle for lane in process.lanes) and time.monotonic() - since < MAX_BACK_OFF_S
        self._back_off_s = min(max(2 * self._back_off_s, FIRST_BACK_OFF_S), MAX_BACK_OFF_S) if by_itself else 0
        self.idle[:] = [lane for lane in self.idle if lane not in process.lanes]
        for lane in process.lanes:
            self.on_lost(lane, reason)
        self._facilities.on_state_change()
        restart = tasks.spawn(self._restart(process.spec, lived_s=time.monotonic() - since))
        self._restarts.add(restart)
        restart.add_done_callback(self._restarts.discard)

    async def _restart(self, spec: ModelSpec, lived_s: float) -> None:
        back_off_s = FIRST_BACK_OFF_S
        await asyncio.sleep(max(back_off_s, self._back_off_s) - lived_s)
        while True:
            try:
                await self._start_process(spec)
                break
            except (LoadError, OSError) as error:
                self._last_trouble = str(error)
                log.error("cannot restart %s: %s", spec.instance_name, error)
                self._facilities.on_state_change()
                await asyncio.sleep(back_off_s := min(back_off_s * 2, MAX_BACK_OFF_S))
        self._facilities.on_state_change()
        self.on_idle()


def _instances(config: Message) -> dict[str, Message]:
    """Each instance's group, by the instance's name."""
    instances: dict[str, Message] = {}
    for group in config.instance_group:
        for index in range(0 if group.passive else group.count):
            name = f"{group.name}_{index}"
            instances[f"{name}_{len(instances)}" if name in instances else name] = group
    return instances


def _plan_processes(source: ModelSource, instances: dict[str, Message], cores: int) -> list[ModelSpec]:
    """One process with a thread for each instance where the runtime frees the GIL, and else a process each."""
    if not instances:
        raise LoadError("every instance_group is passive, so nothing would answer")
    config = source.config
    threaded = BACKENDS[config.backend].threaded
    path = model_file(config, source.folder / str(source.version))
    return [
        ModelSpec(
            name=config.name,
            version=source.version,
            folder=str(source.folder),
            file=str(path),
            config=config_to_json(config),
            instance_name=name,
            instance_kind=model_config_pb2.ModelInstanceGroup.Kind.Name(group.kind).removeprefix("KIND_"),
            lanes=len(instances) if threaded else 1,
            cores=cores,
            threads=max(1, cores // len(instances)),
        )
        for name, group in list(instances.items())[: 1 if threaded else None]
    ]

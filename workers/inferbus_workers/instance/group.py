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
from inferbus.memory.pool import Pool
from inferbus.protos import model_config_pb2
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.catalog import BACKENDS, model_file
from inferbus_workers.instance.lane import Lane
from inferbus_workers.instance.process import FINALIZE_S, InstanceProcess
from inferbus_workers.repository import ModelSource

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.1
MAX_BACK_OFF_S = 30.0


class InstanceGroup:
    def __init__(
        self, source: ModelSource, version: int, cores: int, pool: Pool, on_trouble_change: Callable[[], None]
    ) -> None:
        self.config = source.config
        self.idle: list[Lane] = []
        self.on_idle: Callable[[], None] = lambda: None  # when an instance joins; a finished batch has its own callback
        with source.blamed():
            self._specs = _plan_processes(source, version, cores)
        self.count = sum(spec.lanes for spec in self._specs)
        self._source = source
        self._pool = pool
        self._on_trouble_change = on_trouble_change
        self._processes: set[InstanceProcess] = set()
        self._serving: dict[InstanceProcess, float] = {}  # since when
        self._restarts: set[asyncio.Task[None]] = set()
        self._last_trouble = ""

    @property
    def trouble(self) -> str:
        return "" if self._serving else f"restarting: {self._last_trouble}"

    async def start(self) -> None:
        """Load every instance, or raise `LoadError` and leave none."""
        try:
            first = self._new_process(dataclasses.replace(self._specs[0], completes_config=True))
            completed = await first.open()
            with self._source.blamed():
                self.config = config_from_json(completed)
                fill_defaults(self.config)
                check_config(self.config)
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

    def _new_process(self, spec: ModelSpec) -> InstanceProcess:
        self._processes.add(process := InstanceProcess(spec, partial(Lane, self._pool), self._exited))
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
        if process not in self._processes:
            raise LoadError(self._last_trouble)
        self._serving[process] = time.monotonic()
        for lane in process.lanes:
            lane.on_idle = self.idle.append
        self.idle.extend(process.lanes)

    def _exited(self, process: InstanceProcess, reason: str) -> None:
        self._processes.discard(process)
        self._last_trouble = reason
        if (since := self._serving.pop(process, None)) is None:
            return
        log.error("%s; starting another", reason)
        self.idle[:] = [lane for lane in self.idle if lane not in process.lanes]
        self._on_trouble_change()
        restart = tasks.spawn(self._restart(process.spec, lived_s=time.monotonic() - since))
        self._restarts.add(restart)
        restart.add_done_callback(self._restarts.discard)

    async def _restart(self, spec: ModelSpec, lived_s: float) -> None:
        back_off_s = FIRST_BACK_OFF_S
        await asyncio.sleep(max(0, back_off_s - lived_s))
        while True:
            try:
                await self._start_process(spec)
                break
            except (LoadError, OSError) as error:
                self._last_trouble = str(error)
                log.error("cannot restart %s: %s", spec.instance_name, error)
                self._on_trouble_change()
                await asyncio.sleep(back_off_s := min(back_off_s * 2, MAX_BACK_OFF_S))
        self._on_trouble_change()
        self.on_idle()


def _plan_processes(source: ModelSource, version: int, cores: int) -> list[ModelSpec]:
    """One process with a thread for each instance where the runtime frees the GIL, and else a process each."""
    config = source.config
    instances = [
        (f"{group.name}_{index}", model_config_pb2.ModelInstanceGroup.Kind.Name(group.kind).removeprefix("KIND_"))
        for group in config.instance_group
        if not group.passive
        for index in range(group.count)
    ]
    if not instances:
        raise LoadError("every instance_group is passive, so nothing would answer")
    threaded = BACKENDS[config.backend].threaded
    path = model_file(config, source.folder / str(version))
    return [
        ModelSpec(
            name=config.name,
            version=version,
            folder=str(source.folder),
            file=str(path),
            config=config_to_json(config),
            instance_name=name,
            instance_kind=kind,
            lanes=len(instances) if threaded else 1,
            cores=cores,
            threads=max(1, cores // len(instances)),
        )
        for name, kind in (instances[:1] if threaded else instances)
    ]

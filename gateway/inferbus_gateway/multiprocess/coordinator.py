"""Keeps the gateway processes of a group in step. No request passes through it."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from io import FileIO

from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus_gateway.core.tracing.files import TraceFiles
from inferbus_gateway.metrics.process_stats import ProcessStats, summed
from inferbus_gateway.multiprocess import messages as says
from inferbus_gateway.multiprocess.channel import KIND, Channel, ClosedError

log = logging.getLogger(__name__)

LATE_S = 1  # of silence, before a process is passed over for new connections
HUNG_S = 30  # and before it is killed, since changes wait for every process
REPORT_PATIENCE_S = 2  # then a process's last stats stand
MAX_RETIRED_COUNTS = 2**18


@dataclass(eq=False)
class _Process:
    channel: Channel
    pid: int = 0  # once it has asked to join
    joined: bool = False
    drained: bool = False
    silent_s: float = 0  # counted in ticks, so that a pause of the whole machine is nobody's fault
    status: says.Status = field(default_factory=says.Status)
    stats: ProcessStats = field(default_factory=ProcessStats)


class GatewayCoordinator:
    def __init__(self, size: int, trace_files: TraceFiles | None, stopping: asyncio.Event) -> None:
        self._size = size
        self._trace_files = trace_files
        self._stopping = stopping
        self._processs: list[_Process] = []
        self._all_started = False
        self._regions: dict[tuple[str, str], tuple[says.AddRegion, FileIO | None]] = {}  # by tenant and name
        self._changing_regions = asyncio.Lock()
        self._retired = ProcessStats()  # of processes that have ended, so that no counter falls

    def new_channel(self) -> socket.socket:
        """Gives the end for a process that is about to start."""
        ours, theirs = socket.socketpair(type=KIND)
        self._processs.append(process := _Process(Channel(ours)))
        process.channel.start(partial(self._handle, process))
        return theirs

    def targets(self) -> list[Channel]:
        """Of those that could take a connection, the ones that would serve it best."""
        able = [each for each in self._joined() if not each.channel.is_behind]
        ranks = [(each.status.draining, each.silent_s > LATE_S, bool(each.status.problem)) for each in able]
        best = min(ranks, default=None)
        return [each.channel for each, rank in zip(able, ranks, strict=True) if rank == best]

    def why_not_ready(self) -> Iterator[str]:
        problems = [each.status.problem for each in self._joined() if each.silent_s <= LATE_S]
        if self._stopping.is_set():
            yield "the gateway is shutting down"
        elif all(problems):
            yield next(iter(problems), "no process of the gateway answers")

    async def keep_watch(self) -> None:
        while True:
            await asyncio.sleep(says.STATUS_EVERY_S)
            for process in list(self._processs):
                process.silent_s += says.STATUS_EVERY_S
                if process.channel.closed.is_set():
                    self._retire(process)
                elif process.pid and process.silent_s > HUNG_S:
                    log.error("gateway process %d has been silent for %d s; killing it", process.pid, HUNG_S)
                    process.channel.close()
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, signal.SIGKILL)

    async def close(self) -> None:
        """Once the processes have ended."""
        await tasks.poll_until(lambda: all(each.channel.closed.is_set() for each in self._processs), LATE_S)
        if self._trace_files:
            await self._trace_files.close()

    def _joined(self) -> list[_Process]:
        return [each for each in self._processs if each.joined and not each.channel.closed.is_set()]

    async def _handle(self, process: _Process, message: says.AnyMessage, file: FileIO | None) -> says.Answer | None:
        match message:
            case says.Join(pid):
                await self._admit(process, pid)
            case says.Status():
                process.status, process.silent_s = message, 0
                self._note_started()
            case says.Drained():
                await self._wait_for_others_to_drain(process)
            case says.Traced(visits, setting) if self._trace_files:
                self._trace_files.add(visits, setting)
            case says.AddRegion():
                await self._add_region(message, file)
            case says.DropRegions():
                await self._drop_regions(message)
            case says.Refresh():
                await self._ask_all(message)
            case says.SequenceEnded():
                for other in self._joined():
                    if other is not process:
                        other.channel.tell(message)
            case says.Report():
                await asyncio.gather(*map(self._read_stats, self._joined()))
                return says.Answer(summed([self._retired, *(each.stats for each in self._processs)]))
        return None

    async def _admit(self, process: _Process, pid: int) -> None:
        process.pid, process.silent_s = pid, 0
        async with self._changing_regions:
            for message, file in self._regions.values():
                try:
                    await process.channel.ask(message, file.fileno() if file else None)
                except ClosedError:
                    return
                except InferError as error:
                    log.warning("gateway process %d lacks a region: %s", pid, error)
            if self._all_started:
                await process.channel.ask(says.AllStarted())
            process.joined = True
        self._note_started()

    def _note_started(self) -> None:
        if not self._all_started and sum(each.status.started for each in self._joined()) >= self._size:
            self._all_started = True
            for process in self._joined():
                process.channel.tell(says.AllStarted())

    async def _wait_for_others_to_drain(self, process: _Process) -> None:
        def is_draining(other: _Process) -> bool:
            return (self._stopping.is_set() or other.status.draining) and (other.status.busy or not other.drained)

        process.drained = True
        while any(map(is_draining, self._joined())):
            await asyncio.sleep(0.01)
        process.joined = False

    async def _add_region(self, message: says.AddRegion, file: FileIO | None) -> None:
        """All processes have it, or none."""
        async with self._changing_regions:
            failures = await self._ask_all(message, file)
            if failure := next(filter(None, failures.values()), None):
                undo = says.DropRegions(message.tenant, message.asked.name, message.asked.kind)
                await asyncio.gather(*(_failure_of(each, undo) for each, failed in failures.items() if not failed))
                raise failure
            self._regions[message.tenant, message.asked.name] = message, file

    async def _drop_regions(self, message: says.DropRegions) -> None:
        async with self._changing_regions:
            for tenant, name in [(message.tenant, message.name)] if message.name else list(self._regions):
                added, _ = self._regions.get((tenant, name), (None, None))
                if added and (tenant, added.asked.kind) == (message.tenant, message.kind):
                    del self._regions[tenant, name]
            await self._ask_all(message)

    async def _ask_all(self, message: says.AnyMessage, file: FileIO | None = None) -> dict[_Process, InferError | None]:
        processs = self._joined()
        failures = await asyncio.gather(*(_failure_of(each, message, file) for each in processs))
        return dict(zip(processs, failures, strict=True))

    async def _read_stats(self, process: _Process) -> None:
        with contextlib.suppress(InferError, TimeoutError):
            async with asyncio.timeout(REPORT_PATIENCE_S):
                process.stats = (await process.channel.ask(says.Report())).stats or process.stats

    def _retire(self, process: _Process) -> None:
        self._processs.remove(process)
        usage = summed([self._retired, process.stats]).usage
        self._retired = ProcessStats(dict(list(usage.items())[-MAX_RETIRED_COUNTS:]))


async def _failure_of(process: _Process, message: says.AnyMessage, file: FileIO | None = None) -> InferError | None:
    """A process's death is none: its replacement is brought up to date when it joins."""
    try:
        await process.channel.ask(message, file.fileno() if file else None)
    except InferError as error:
        return None if isinstance(error, ClosedError) else error
    return None

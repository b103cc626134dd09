"""One gateway process of a group: it serves the connections that it is handed, and shares its state with the rest."""

import asyncio
import contextlib
import os
import socket
import sys
import time
from collections import defaultdict
from functools import partial
from io import FileIO

from inferbus.protocol.traces import Visit
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus.tracing.settings import Setting
from inferbus_gateway.access.identity import Permission
from inferbus_gateway.core.regions import Regions
from inferbus_gateway.core.registrations import Registration, SequenceKey
from inferbus_gateway.core.shared_state import OpenSequences, ProcessStatus, SharedState
from inferbus_gateway.core.tracing.files import FLUSH_PATIENCE_S
from inferbus_gateway.metrics.process_stats import ProcessStats
from inferbus_gateway.multiprocess import messages as says
from inferbus_gateway.multiprocess.channel import Channel
from inferbus_gateway.multiprocess.shared_counters import SharedCounters
from inferbus_gateway.server import Gateway

BROKER_PATIENCE_S = 2  # then it joins without them, so that clients are told what is wrong

_NOT_IN_REGISTRY = ("shared-memory", "inference")  # regions and jobs


class GatewayProcess(SharedState):
    """A change to the shared state goes to the coordinator, and is made here when it comes back."""

    def __init__(self, number: int, counters_descriptor: int) -> None:
        """The channel to the coordinator is this process's standard input."""
        self.number = number
        self._coordinator = Channel(socket.socket(fileno=os.dup(sys.stdin.fileno())))
        self.all_started = False
        self.sequences = OpenSequences(time.monotonic)
        self.regions = defaultdict[str, Regions](Regions)
        self.trace_counters = SharedCounters(counters_descriptor)
        self.trace_files = _CoordinatorsFiles(self._coordinator)

    async def add_region(self, tenant: str, asked: Registration) -> None:
        file = self.regions[tenant].open(asked)
        await self._coordinator.ask(says.AddRegion(tenant, asked), file.fileno() if file else None)

    async def drop_regions(self, tenant: str, name: str, kind: str) -> None:
        await self._coordinator.ask(says.DropRegions(tenant, name, kind))

    async def publish_change(self, permission: Permission) -> None:
        if permission.api not in _NOT_IN_REGISTRY:
            await self._coordinator.ask(says.Refresh())

    def may_be_open(self, key: SequenceKey) -> bool:
        """It may have begun at any process. Its worker knows."""
        return True

    def end_sequence(self, key: SequenceKey) -> None:
        self.sequences.keep(key, 0)
        self._coordinator.tell(says.SequenceEnded(key))

    def report(self, status: ProcessStatus) -> None:
        self._coordinator.tell(says.Status(*status))

    async def wait_for_others_to_drain(self, timeout_s: float) -> None:
        with contextlib.suppress(InferError, TimeoutError):
            await asyncio.wait_for(self._coordinator.ask(says.Drained()), timeout_s)

    async def read_stats(self) -> ProcessStats:
        """Those of the whole group."""
        return (await self._coordinator.ask(says.Report())).stats or ProcessStats()

    async def take_part(self, gateway: Gateway) -> None:
        """Runs until it is cancelled."""
        service, changed = gateway.service, asyncio.Event()
        self._coordinator.start(partial(self._handle, gateway))
        await tasks.poll_until(lambda: service.bus.connected, BROKER_PATIENCE_S)
        with contextlib.suppress(InferError):
            await service.registry.refresh()
        service.registry.on_change.append(changed.set)
        self._coordinator.tell(says.Join(os.getpid()))
        while True:
            changed.clear()
            self.report(service.status())
            await tasks.wait_for(changed, says.STATUS_EVERY_S)

    async def _handle(self, gateway: Gateway, message: says.AnyMessage, file: FileIO | None) -> says.Answer | None:
        match message:
            case says.Connection(protocol) if file:
                with file:
                    connection = socket.socket(fileno=os.dup(file.fileno()))
                await gateway.adopt(protocol, connection)
            case says.AllStarted():
                self.all_started = True
                self.report(gateway.service.status())
            case says.AddRegion(tenant, asked):
                await self.regions[tenant].register(asked, file)
            case says.DropRegions(tenant, name, kind):
                self.regions[tenant].unregister(name, kind)
            case says.Refresh():
                await gateway.service.registry.refresh()
            case says.SequenceEnded(key):
                self.sequences.keep(key, 0)
            case says.Report():
                return says.Answer(gateway.own_stats())
        return None


class _CoordinatorsFiles:
    """The coordinator writes the group's trace files."""

    def __init__(self, coordinator: Channel) -> None:
        self._coordinator = coordinator

    def add(self, visits: list[Visit], setting: Setting) -> None:
        self._coordinator.tell(says.Traced(visits, setting))

    async def close(self) -> None:
        await tasks.poll_until(lambda: not self._coordinator.is_behind, FLUSH_PATIENCE_S)

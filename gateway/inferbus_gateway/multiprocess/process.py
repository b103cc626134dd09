"""One process of a group: it joins the hub, takes the connections that it is dealt, and does as the hub asks."""

import asyncio
import contextlib
import os
import socket
import sys
from io import FileIO
from typing import Any

from inferbus.protocol.traces import Visit
from inferbus.registry.base import Registry
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus.tracing.settings import Setting, TraceOptions
from inferbus_gateway.core.tracing.files import FLUSH_PATIENCE_S
from inferbus_gateway.core.tracing.tracer import Tracer
from inferbus_gateway.metrics.process_stats import ProcessStats
from inferbus_gateway.multiprocess import messages as says
from inferbus_gateway.multiprocess.channel import Channel
from inferbus_gateway.multiprocess.service import MemberService
from inferbus_gateway.multiprocess.shared_counters import SharedCounters
from inferbus_gateway.server import Gateway

BROKER_PATIENCE_S = 2  # then it joins without them, so that clients are told what is wrong


class GatewayProcess:
    _service: MemberService
    _gateway: Gateway

    def __init__(self, number: int, counters: int) -> None:
        """The channel to the hub is this process's standard input. `tallies` is a descriptor."""
        self.number = number
        self._coordinator = Channel(socket.socket(fileno=os.dup(sys.stdin.fileno())))
        self._counters = SharedCounters(counters)

    def new_tracer(self, registry: Registry, options: TraceOptions) -> Tracer:
        return Tracer(registry, options, self._counters, _TracesToHub(self._coordinator))

    def new_service(self, *arguments: Any) -> MemberService:
        self._service = MemberService(self._coordinator, *arguments)
        return self._service

    async def read_stats(self) -> ProcessStats:
        return (await self._coordinator.ask(says.Report())).stats or ProcessStats()

    async def take_part(self, gateway: Gateway) -> None:
        """Runs until it is cancelled."""
        self._gateway, service, changed = gateway, self._service, asyncio.Event()
        self._coordinator.start(self._handle)
        await tasks.poll_until(lambda: service.bus.connected, BROKER_PATIENCE_S)
        with contextlib.suppress(InferError):
            await service.registry.refresh()
        service.registry.on_change.append(changed.set)
        self._coordinator.tell(says.Join(os.getpid()))
        while True:
            changed.clear()
            self._coordinator.tell(service.status())
            await tasks.wait_for(changed, says.STATUS_EVERY_S)

    async def _handle(self, message: says.AnyMessage, file: FileIO | None) -> says.Answer | None:
        service = self._service
        match message:
            case says.Connection(protocol) if file:
                with file:
                    connection = socket.socket(fileno=os.dup(file.fileno()))
                await self._gateway.adopt(protocol, connection)
            case says.AllStarted():
                service.all_started = True
                self._coordinator.tell(service.status())
            case says.AddRegion(tenant, asked):
                await service.actions.regions.of(tenant).register(asked, file)
            case says.DropRegions(tenant, name, kind):
                service.actions.regions.of(tenant).unregister(name, kind)
            case says.Refresh():
                await service.registry.refresh()
            case says.SequenceEnded(key):
                service.forget_sequence(key)
            case says.Report():
                return says.Answer(self._gateway.own_stats())
        return None


class _TracesToHub:
    def __init__(self, coordinator: Channel) -> None:
        self._coordinator = coordinator

    def add(self, visits: list[Visit], setting: Setting) -> None:
        self._coordinator.tell(says.Traced(visits, setting))

    async def close(self) -> None:
        await tasks.poll_until(lambda: not self._coordinator.is_behind, FLUSH_PATIENCE_S)

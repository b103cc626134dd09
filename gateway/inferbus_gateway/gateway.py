"""A gateway's life: listen, serve, then drain and close."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from inferbus import tasks
from inferbus.errors import SetupError
from inferbus.urls import host_and_port
from inferbus_gateway.context import IDLE_S, Context
from inferbus_gateway.grpc.methods import GrpcMethods
from inferbus_gateway.grpc.transport import Http2Connection
from inferbus_gateway.http.connection import HttpConnection
from inferbus_gateway.http.routes import HttpRoutes, MetricsRoute
from inferbus_gateway.metrics.page import Metrics, MetricsOptions
from inferbus_gateway.service import Service
from inferbus_gateway.tls import Tls

CLOSE_PATIENCE_S = 5
CHECK_EVERY_S = 5


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return host_and_port(*self)


class Gateway:
    def __init__(
        self,
        service: Service,
        context: Context,
        metrics_options: MetricsOptions,
        shares_ports: Collection[str],
        tls: Mapping[str, Tls],
    ) -> None:
        """`shares_ports` names the protocols whose port other processes may listen on too."""
        self._metrics_options = metrics_options
        self._shares_ports = shares_ports
        self.tls = tls  # by protocol
        self.service = service
        self.addresses: dict[str, Address] = {}
        self._context = context
        self._servers: list[asyncio.Server] = []
        self._metrics: Metrics | None = None
        self._loops: list[asyncio.Task[None]] = []

    async def start(self, http: Address | None, grpc: Address | None, metrics: Address | None) -> None:
        context = self._context
        if http:
            routes = HttpRoutes(self.service, context)
            await self._listen("http", http, partial(HttpConnection, context, routes))
            self._loops.append(tasks.spawn(routes.watcher.keep_reading()))
        if grpc:
            await self._listen(
                "grpc", grpc, partial(Http2Connection, context, GrpcMethods(self.service, context).accept)
            )
        if metrics:
            self._metrics = Metrics(
                self.service, f"{socket.gethostname()}:{metrics.port or os.getpid()}", self._metrics_options
            )
            await self._listen(
                "metrics", metrics, partial(HttpConnection, context, MetricsRoute(self._metrics, context))
            )
        self._loops.append(tasks.spawn(self._keep_house()))

    async def stop(self, drain_s: float) -> None:
        give_up_at = time.monotonic() + drain_s
        await self.service.drain(drain_s)
        self._context.to_write.run()
        for server in self._servers:
            server.close()
        for connection in list(self._context.connections):
            connection.close()
        if self._metrics is not None:
            await self._metrics.resign()
        patience_s = max(give_up_at - time.monotonic(), CLOSE_PATIENCE_S)
        await tasks.poll_until(lambda: not self._context.connections, patience_s)
        await tasks.end_loops(*self._loops)

    async def _listen(self, name: str, address: Address, connect: Callable[[], asyncio.BaseProtocol]) -> None:
        limits, tls = self._context.limits, self.tls.get(name)
        options: dict[str, Any] = {"backlog": socket.SOMAXCONN, "reuse_port": name in self._shares_ports}
        if tls is not None:
            options |= {
                "ssl": tls.context,
                "ssl_handshake_timeout": limits.stall_s,
                "ssl_shutdown_timeout": max(limits.timeout_s, limits.stall_s),
            }
        try:
            server = await asyncio.get_running_loop().create_server(connect, *address, **options)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise SetupError(
                f"cannot listen on {address}: {cause}; choose another --{name}-port or --{name}-address"
            ) from None
        for listener in server.sockets if tls else ():  # TLS hides what is unsent, so the kernel must see the stall
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(limits.stall_s, IDLE_S) * 1000))
        self._servers.append(server)
        self.addresses[name] = Address(address.host, server.sockets[0].getsockname()[1])

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(min(CHECK_EVERY_S, self._context.limits.stall_s / 4))
            for connection in list(self._context.connections):
                connection.check_progress()
            for tls in self.tls.values():
                tls.renew()

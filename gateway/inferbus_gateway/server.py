"""A gateway's life: listen, serve, then drain and close."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from inferbus.system import tasks
from inferbus_gateway.activity.monitor import ActivityMonitor
from inferbus_gateway.core.context import IDLE_S, Connection, Context
from inferbus_gateway.core.service import Service
from inferbus_gateway.grpc.methods import GrpcMethods
from inferbus_gateway.grpc.transport import Http2Connection
from inferbus_gateway.http.connection import HttpConnection
from inferbus_gateway.http.routes import HttpRoutes, MetricsRoute
from inferbus_gateway.metrics.page import Metrics
from inferbus_gateway.metrics.process_stats import LIMITS, ProcessStats
from inferbus_gateway.metrics.reading import MetricsOptions
from inferbus_gateway.ports import Address, listen
from inferbus_gateway.tls import Tls

CLOSE_PATIENCE_S = 5
CHECK_EVERY_S = 5


class Gateway:
    def __init__(
        self, service: Service, context: Context, addresses: Mapping[str, Address], tls: Mapping[str, Tls]
    ) -> None:
        """`addresses` and `tls` are by protocol: http, grpc or metrics."""
        self.service = service
        self.addresses = dict(addresses)
        self.tls = tls
        self._context = context
        self._connect: dict[str, Callable[[], asyncio.BaseProtocol]] = {}
        self._servers: list[asyncio.Server] = []
        self._metrics: Metrics | None = None
        self._loops: list[asyncio.Task[None]] = []

    def start(self, metrics: MetricsOptions, read_stats: Callable[[], Awaitable[ProcessStats]] | None = None) -> None:
        """Then either `listen`, or `adopt` connections. `read_stats` gives a group's, in place of its own."""
        service, context = self.service, self._context
        if "http" in self.addresses:
            monitor = ActivityMonitor(service)
            self._connect["http"] = partial(HttpConnection, context, HttpRoutes(service, context, monitor))
            self._loops.append(tasks.spawn(monitor.keep_reading()))
        if "grpc" in self.addresses:
            self._connect["grpc"] = partial(Http2Connection, context, GrpcMethods(service, context).accept)
        if address := self.addresses.get("metrics"):
            holder = f"{socket.gethostname()}:{address.port or os.getpid()}"
            self._metrics = Metrics(service, holder, metrics, read_stats or self._read_own_stats)
            self._connect["metrics"] = partial(HttpConnection, context, MetricsRoute(self._metrics, context))
        self._loops.append(tasks.spawn(self._check_stalls_and_certificates()))

    async def listen(self) -> None:
        for protocol, connect in self._connect.items():
            wanted, options = self.addresses[protocol], self._tls_options(protocol)
            server, self.addresses[protocol] = await listen(protocol, wanted, connect, **options)
            self._servers.append(server)
            for listener in server.sockets if options else ():
                listener.setsockopt(*self._stall_option())

    async def adopt(self, protocol: str, connection: socket.socket) -> None:
        """Serve a connection that another process has accepted."""
        options = self._tls_options(protocol)
        with contextlib.suppress(OSError):  # the client has left, or its handshake has failed
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if options:
                connection.setsockopt(*self._stall_option())
            await asyncio.get_running_loop().connect_accepted_socket(self._connect[protocol], connection, **options)

    async def stop(self, drain_s: float) -> None:
        give_up_at = time.monotonic() + drain_s
        await self.service.drain(drain_s)
        self._context.to_write.run()
        for server in self._servers:
            server.close()
        told: set[Connection] = set()

        def close_the_rest() -> bool:  # again and again, since one may have been in its TLS handshake
            for connection in self._context.connections - told:
                told.add(connection)
                connection.close()
            return not self._context.connections

        await tasks.poll_until(close_the_rest, max(give_up_at - time.monotonic(), CLOSE_PATIENCE_S))
        if self._metrics is not None:
            await self._metrics.release_lease()
        await tasks.end_loops(*self._loops)
        self._context.offload.close()

    def own_stats(self) -> ProcessStats:
        accounts = self.service.tenancy.accounts
        usage: dict[tuple[str, str, str], int] = {}
        for use, account in accounts.by_use.items():
            counts = {"requests": account.requests, "rows": account.rows} | {x: account.refusals[x] for x in LIMITS}
            usage |= {(*use, what): count for what, count in counts.items()}
        in_flight = {name: tenant.slots.used for name, tenant in accounts.tenants.items()}
        return ProcessStats(usage, in_flight, self.service.wants_a_worker)

    async def _read_own_stats(self) -> ProcessStats:
        return self.own_stats()

    def _tls_options(self, protocol: str) -> dict[str, Any]:
        if protocol not in self.tls:
            return {}
        limits = self._context.limits
        return {
            "ssl": self.tls[protocol].context,
            "ssl_handshake_timeout": limits.stall_s,
            "ssl_shutdown_timeout": max(limits.timeout_s, limits.stall_s),
        }

    def _stall_option(self) -> tuple[int, int, int]:
        """TLS hides what is unsent, so the kernel must see the stall."""
        return socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(self._context.limits.stall_s, IDLE_S) * 1000)

    async def _check_stalls_and_certificates(self) -> None:
        while True:
            await asyncio.sleep(min(CHECK_EVERY_S, self._context.limits.stall_s / 4))
            for connection in list(self._context.connections):
                connection.check_progress()
            for tls in self.tls.values():
                tls.renew()

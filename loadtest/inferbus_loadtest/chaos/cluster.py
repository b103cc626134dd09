"""The processes under test. Each gateway and worker reaches the brokers through cables of its own."""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

import psutil
from redis.asyncio import Redis

from inferbus.transfer.pool import POISON_VARIABLE
from inferbus_loadtest import LOOPBACK
from inferbus_loadtest.brokers import NATS_USER, nats_server, redis_server
from inferbus_loadtest.chaos.cable import Cable
from inferbus_loadtest.chaos.models import write_repository
from inferbus_loadtest.members import Member, Programs, free_ports


class Cluster:
    def __init__(self, programs: Programs, folder: Path, nats_nodes: int) -> None:
        self._programs = programs
        self._folder = folder
        self._password = secrets.token_hex(24)
        self._ports = iter(free_ports(2 * nats_nodes + 3))
        routes = [next(self._ports) for _ in range(nats_nodes)]
        self.nats = [
            nats_server(
                programs.nats, f"nats {n + 1}", folder, next(self._ports), self._password, routes[n:] + routes[:n]
            )
            for n in range(nats_nodes)
        ]
        self.redis = redis_server(programs.redis, folder, next(self._ports), self._password)
        self.cables = defaultdict[Member, list[Cable]](list)  # those that a partition of each cuts
        self.workers: list[Member] = []
        self.gateways: list[Member] = []

    @property
    def members(self) -> list[Member]:
        return [*self.gateways, *self.workers, self.redis, *self.nats]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        write_repository(self._folder / "models")
        try:
            for number in (1, 2):
                models = [
                    f"--model-repository={self._folder / 'models'}",
                    "--model-control-mode=explicit",
                    "--load-model=*",
                ]
                self.workers.append(await self._own("worker", number, "the worker is ready", 0, models))
                port = next(self._ports)
                listening = [f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"]
                self.gateways.append(await self._own("gateway", number, "gRPC  ", port, listening))
            for member in reversed(self.members):
                member.start()
            for member in self.members:
                await member.ready()
            yield
        finally:
            for member in self.members:
                await member.stop()
                for cable in self.cables[member]:
                    cable.remove()

    async def wipe_redis(self) -> None:
        async with Redis(host=LOOPBACK, port=self.redis.port, password=self._password) as redis:
            await redis.flushall()

    def memory_and_files(self) -> tuple[int, int]:
        resident = files = 0
        for process in [process for member in self.members for process in member.family()]:
            with contextlib.suppress(psutil.Error):
                resident, files = resident + process.memory_info().rss, files + process.num_fds()
        return resident, files

    async def _own(self, role: str, number: int, ready_words: str, port: int, flags: list[str]) -> Member:
        command, log_file = [*self._programs.inferbus, role, *flags], self._folder / f"{role}-{number}.log"
        member = Member(f"{role} {number}", command, ready_words, log_file, port)
        for broker in (self.redis, *self.nats):
            await (cable := Cable(broker.port)).lay()
            self.cables[member].append(cable)
            self.cables[broker].append(cable)
        redis, *nats = (f"{self._password}@{LOOPBACK}:{cable.port}" for cable in self.cables[member])
        member.variables = {
            "INFERBUS_ALLOW_DEBUGGERS": "true",  # or only root could count its open files
            POISON_VARIABLE: "1",
            "INFERBUS_REDIS": f"redis://:{redis}",
            "INFERBUS_NATS": ",".join(f"nats://{NATS_USER}:{address}" for address in nats),
        }
        return member

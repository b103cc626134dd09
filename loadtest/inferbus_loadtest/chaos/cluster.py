"""The processes under test. Each gateway and worker reaches the brokers through cables of its own."""

import contextlib
import json
import secrets
import signal
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import psutil
from redis.asyncio import Redis

from inferbus_loadtest.chaos.cable import LOOPBACK, Cable
from inferbus_loadtest.chaos.models import write_repository
from inferbus_loadtest.members import Member, Programs, free_ports


class Cluster:
    def __init__(self, programs: Programs, folder: Path, nats_nodes: int) -> None:
        self._programs = programs
        self._folder = folder
        self._password = secrets.token_hex(24)
        self._ports = iter(free_ports(2 * nats_nodes + 3))
        routes = [next(self._ports) for _ in range(nats_nodes)]
        self.nats = [self._nats(number, routes) for number in range(nats_nodes)]
        self.redis = self._redis()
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
                member.signal(signal.SIGKILL)
                for cable in member.cables:
                    cable.remove()
            for member in self.members:
                await member.ended()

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
        member = self._member(f"{role} {number}", [*self._programs.inferbus, role, *flags], ready_words, port)
        for broker in (self.redis, *self.nats):
            await (cable := Cable(broker.port)).lay()
            member.cables.append(cable)
            broker.cables.append(cable)
        redis, *nats = (f"{self._password}@{LOOPBACK}:{cable.port}" for cable in member.cables)
        member.variables = {
            "INFERBUS_ALLOW_DEBUGGERS": "true",  # or only root could count its open files
            "INFERBUS_REDIS": f"redis://:{redis}",
            "INFERBUS_NATS": ",".join(f"nats://chaos:{address}" for address in nats),
        }
        return member

    def _nats(self, number: int, routes: list[int]) -> Member:
        port, config = next(self._ports), self._folder / f"nats-{number}.conf"
        account = {"user": "chaos", "password": self._password}
        options: dict[str, object] = {
            "server_name": f"nats-{number}",
            "listen": f"{LOOPBACK}:{port}",
            "authorization": account,
            "jetstream": {"store_dir": str(self._folder / f"jetstream-{number}")},
        }
        if len(routes) > 1:
            options["cluster"] = {
                "name": "chaos",
                "listen": f"{LOOPBACK}:{routes[number]}",
                "authorization": account,
                "routes": [f"nats://chaos:{self._password}@{LOOPBACK}:{route}" for route in routes],
            }
        config.write_text(json.dumps(options, indent=1, ensure_ascii=False))
        return self._member(
            f"nats {number + 1}", [self._programs.nats, "--config", str(config)], "Server is ready", port
        )

    def _redis(self) -> Member:
        port, config = next(self._ports), self._folder / "redis.conf"
        config.write_text(f'bind {LOOPBACK}\nport {port}\nrequirepass {self._password}\nsave ""\n')
        command = [self._programs.redis, str(config), "--dir", str(self._folder)]
        return self._member("redis", command, "Ready to accept", port)

    def _member(self, name: str, command: Sequence[str], ready_words: str, port: int) -> Member:
        return Member(name, command, ready_words, self._folder / f"{name.replace(' ', '-')}.log", port)

"""The processes under test. Each gateway and worker reaches the brokers through cables of its own."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from redis.asyncio import Redis

from inferbus.errors import SetupError
from inferbus.host import tethered
from inferbus_loadtest.chaos.cable import LOOPBACK, Cable
from inferbus_loadtest.chaos.models import write_repository

START_PATIENCE_S = 90


@dataclass(frozen=True)
class Programs:
    inferbus: Sequence[str]
    nats: str
    redis: str


@dataclass(eq=False)
class Member:
    name: str
    command: Sequence[str]
    ready_words: str
    log_file: Path
    port: int = 0
    variables: dict[str, str] = field(default_factory=dict)
    cables: list[Cable] = field(default_factory=list)  # those that a partition of it cuts
    child: "subprocess.Popen[bytes] | None" = None
    _log_start: int = 0

    def start(self) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("INFERBUS_")}
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            self.child = subprocess.Popen(
                tethered(self.command),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | self.variables,
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self.child is not None and self.child.poll() is None

    def family(self) -> list[psutil.Process]:
        """Itself, then its models' processes."""
        if self.child is None or not self.running:
            return []
        own = psutil.Process(self.child.pid)
        return [own, *own.children(recursive=True)]

    def signal(self, number: signal.Signals) -> None:
        if self.child is not None:
            self.child.send_signal(number)

    async def ended(self) -> None:
        while self.running:
            await asyncio.sleep(0.02)

    async def ready(self) -> None:
        for _ in range(START_PATIENCE_S * 20):
            log = self.log_file.read_bytes()[self._log_start :].decode(errors="replace")
            if self.ready_words in log:
                return
            if not self.running:
                break
            await asyncio.sleep(0.05)
        raise SetupError(f"{self.name} did not start:\n{log[-2000:]}")


class Cluster:
    def __init__(self, programs: Programs, folder: Path, nats_nodes: int) -> None:
        self._programs = programs
        self._folder = folder
        self._password = secrets.token_hex(24)
        self._ports = iter(_free_ports(2 * nats_nodes + 3))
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


def _free_ports(count: int) -> list[int]:
    """From below the range that outgoing connections use, so that a port is still free when its process restarts."""
    ports: set[int] = set()
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port := 20000 + secrets.randbelow(12000))):
            ports.add(port)
    return list(ports)

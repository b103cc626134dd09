"""Starts the processes of a benchmark on loopback, and ends them."""

import asyncio
import contextlib
import json
import os
import secrets
import subprocess
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from inferbus.errors import SetupError
from inferbus_loadtest.chaos.cable import LOOPBACK
from inferbus_loadtest.members import START_PATIENCE_S, Member, Programs, free_ports

STOP_PATIENCE_S = 10  # a Triton that is killed leaves its files in /dev/shm

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Endpoint:
    member: Member
    http_port: int
    grpc_port: int
    metrics_port: int


class Testbed:
    def __init__(self, programs: Programs, folder: Path) -> None:
        self.programs, self.folder = programs, folder
        self.repository = folder / "models"
        self.repository.mkdir()
        self._members: list[Member] = []
        self._ports = iter(free_ports(256))
        password, nats_port, redis_port = secrets.token_hex(24), next(self._ports), next(self._ports)
        self.nats_url = f"nats://bench:{password}@{LOOPBACK}:{nats_port}"
        self.redis_url = f"redis://:{password}@{LOOPBACK}:{redis_port}"
        options = {
            "listen": f"{LOOPBACK}:{nats_port}",
            "authorization": {"user": "bench", "password": password},
            "jetstream": {"store_dir": str(folder / "jetstream")},
        }
        (nats_config := folder / "nats.conf").write_text(json.dumps(options, indent=1, ensure_ascii=False))
        redis_config = folder / "redis.conf"
        redis_config.write_text(f'bind {LOOPBACK}\nport {redis_port}\nrequirepass {password}\nsave ""\n')
        self.nats = self.member("nats", [programs.nats, "--config", str(nats_config)], "Server is ready")
        self.redis = self.member("redis", [programs.redis, str(redis_config), "--dir", str(folder)], "Ready to accept")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop(*reversed(self._members))

    def member(self, name: str, command: Sequence[str], ready_words: str = "") -> Member:
        """A process that is yet to be started, and that ends with the testbed."""
        member = Member(name, command, ready_words, self.folder / f"{name}-{len(self._members)}.log")
        member.variables = {"INFERBUS_CLUSTER_FILE": str(self.folder / "cluster.json")}
        self._members.append(member)
        return member

    def put_brokers_on(self, host: str) -> None:
        """In place of loopback. Only before they have started."""
        for config in (self.folder / "nats.conf", self.folder / "redis.conf"):
            config.write_text(config.read_text().replace(LOOPBACK, host))
        self.nats_url, self.redis_url = (url.replace(LOOPBACK, host) for url in (self.nats_url, self.redis_url))

    async def worker(self, *flags: str, variables: Mapping[str, str] | None = None) -> Member:
        member = self.member("worker", [*self.programs.inferbus, "worker", *flags], "the worker is ready")
        member.variables |= {**await self.brokers(), **(variables or {})}
        member.start()
        await member.ready()
        return member

    async def gateway(self, *flags: str) -> Endpoint:
        """Start a worker first, or this waits for one."""
        return await self.server([*self.programs.inferbus, "gateway"], *flags, variables=await self.brokers())

    async def serve(self, *flags: str) -> Endpoint:
        return await self.server([*self.programs.inferbus, "serve"], *flags)

    async def server(self, command: Sequence[str], *flags: str, variables: Mapping[str, str] | None = None) -> Endpoint:
        """Any server that takes tritonserver's flags. Returns once it is ready."""
        ports = {name: next(self._ports) for name in ("http", "grpc", "metrics")}
        listening = [
            f for name, port in ports.items() for f in (f"--{name}-address={LOOPBACK}", f"--{name}-port={port}")
        ]
        member = self.member("server", [*command, *listening, *flags])
        member.stop_patience_s = STOP_PATIENCE_S
        member.variables |= variables or {}
        member.start()
        for _ in range(START_PATIENCE_S * 10):
            with contextlib.suppress(OSError):
                await asyncio.to_thread(read_url, ports["http"], "/v2/health/ready")
                return Endpoint(member, *ports.values())
            if not member.running:
                break
            await asyncio.sleep(0.1)
        raise SetupError(f"{command[-1]} did not start:\n{member.log_file.read_text(errors='replace')[-2000:]}")

    async def brokers(self) -> dict[str, str]:
        """Start NATS and Redis unless that has been done, and give the variables that lead to them."""
        for broker in (self.nats, self.redis):
            if broker.child is None:
                broker.start()
        for broker in (self.nats, self.redis):
            await broker.ready()
        return {"INFERBUS_NATS": self.nats_url, "INFERBUS_REDIS": self.redis_url}

    async def command(self, *arguments: str, check: bool = True) -> "subprocess.CompletedProcess[str]":
        """Run an `inferbus` command against this cluster."""
        command, variables = [*self.programs.inferbus, *arguments], os.environ | await self.brokers()
        done = await asyncio.to_thread(subprocess.run, command, env=variables, text=True, capture_output=True)
        if check and done.returncode:
            raise SetupError(f"`inferbus {arguments[0]}` failed:\n{done.stderr[-2000:]}")
        return done

    async def stop(self, *members: Member) -> None:
        for member in members:
            await member.stop()


def read_url(port: int, path: str) -> str:
    with _DIRECT.open(f"http://{LOOPBACK}:{port}{path}", timeout=10) as response:
        return str(response.read().decode())

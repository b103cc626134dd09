"""Starts the processes of a benchmark on loopback, and ends them."""

import asyncio
import contextlib
import os
import secrets
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from inferbus.system.errors import InferError, SetupError
from inferbus_loadtest import LOOPBACK
from inferbus_loadtest.brokers import NATS_USER, nats_server, redis_server
from inferbus_loadtest.members import START_PATIENCE_S, Member, Programs, free_ports
from inferbus_loadtest.perf.over_http import HttpTarget
from inferbus_loadtest.perf.target import Access

STOP_PATIENCE_S = 10  # a Triton that is killed leaves its files in /dev/shm
READ_PATIENCE_S = 10


@dataclass(frozen=True)
class Endpoint:
    member: Member
    http_port: int
    grpc_port: int
    metrics_port: int

    @property
    def http_url(self) -> str:
        return f"{LOOPBACK}:{self.http_port}"

    @property
    def grpc_url(self) -> str:
        return f"{LOOPBACK}:{self.grpc_port}"

    async def get(self, path: str) -> bytes:
        target = HttpTarget(self.http_url, Access())
        try:
            return await asyncio.wait_for(target.get(path), READ_PATIENCE_S)
        finally:
            await target.close()


class Testbed:
    def __init__(self, programs: Programs, folder: Path) -> None:
        self.programs, self.folder = programs, folder
        self.repository = folder / "models"
        self.repository.mkdir()
        self._ports = iter(free_ports(256))
        password = secrets.token_hex(24)
        self.nats = nats_server(programs.nats, "nats", folder, next(self._ports), password)
        self.redis = redis_server(programs.redis, folder, next(self._ports), password)
        self.nats_url = f"nats://{NATS_USER}:{password}@{LOOPBACK}:{self.nats.port}"
        self.redis_url = f"redis://:{password}@{LOOPBACK}:{self.redis.port}"
        self._members = [self.nats, self.redis]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop(*reversed(self._members))

    def member(self, name: str, command: Sequence[str], ready_words: str = "") -> Member:
        """A process that is yet to be started, and that ends with the testbed."""
        member = Member(name, command, ready_words, self.folder / f"{name}-{len(self._members)}.log")
        member.variables = {
            "INFERBUS_CLUSTER_FILE": str(self.folder / "cluster.json"),
            "XDG_STATE_HOME": str(member.log_file.with_suffix(".state")),  # each `inferbus up` is a new cluster
        }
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
        endpoint = Endpoint(member, *ports.values())
        for _ in range(START_PATIENCE_S * 10):
            with contextlib.suppress(InferError, TimeoutError):
                await endpoint.get("/v2/health/ready")
                return endpoint
            if not member.running:
                break
            await asyncio.sleep(0.1)
        raise SetupError(f"{shlex.join(command)} did not start:\n{member.log_file.read_text(errors='replace')[-2000:]}")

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

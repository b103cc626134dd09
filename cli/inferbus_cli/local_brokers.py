"""The nats-server and redis-server that `inferbus up` runs: on loopback, with passwords made for this run."""

import asyncio
import contextlib
import os
import platform
import shutil
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from inferbus.bus.nats_users import OPERATOR, is_producer
from inferbus.errors import SetupError
from inferbus.host import usable_cores
from inferbus_cli.broker_configs import kept_secret, kept_storage_key, nats_config, nats_users, new_secret, redis_config
from inferbus_cli.data_dir import syncs_each_write
from inferbus_cli.settings import LOOPBACK, UpSettings
from inferbus_cli.supervisor import Program

# Debian puts nats-server in /usr/sbin, which is not on an ordinary user's PATH.
_MORE_PLACES = ("/usr/local/sbin", "/usr/sbin", "/usr/local/bin", "/usr/bin")
_PROGRAMS = {"nats-server": ["nats-server"], "redis-server": ["redis-server", "valkey-server"]}
_INSTALLERS = {  # by distribution: the command, and the package that has each program
    "debian": ("sudo apt-get install", {"nats-server": "nats-server", "redis-server": "redis-server"}),
    "fedora": ("sudo dnf install", {"nats-server": "nats-server", "redis-server": "valkey"}),
    "arch": ("sudo pacman -S", {"nats-server": "nats-server", "redis-server": "valkey"}),
    "alpine": ("sudo apk add", {"nats-server": "nats-server", "redis-server": "redis"}),
}
_PORTS = ("http_port", "grpc_port", "metrics_port", "nats_port", "redis_port")
_ELSEWHERE = {"nats-server": "https://nats.io/download/", "redis-server": "https://redis.io/downloads/"}


@dataclass(frozen=True)
class LocalBroker:
    program: Program
    port: int
    url: str
    urls: Mapping[str, str] = field(default_factory=dict)  # by user

    async def wait_until_listening(self) -> None:
        while True:
            with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, self.port), 1):
                return
            await asyncio.sleep(0.01)


def prepare_brokers(settings: UpSettings, folder: Path, data: Path | None) -> tuple[LocalBroker, LocalBroker]:
    """Write their configuration into a folder that only this user can read. `data` outlives the run."""
    nats, redis = require_programs("\nOr use `inferbus serve`, which needs neither server.")
    return _nats(nats, settings, folder, data), _redis(redis, settings.redis_port, folder, data)


def require_programs(alternative: str = "") -> tuple[str, str]:
    """The paths of nats-server and redis-server."""
    found = {name: find_program(name) for name in _PROGRAMS}
    if missing := [name for name, path in found.items() if not path]:
        raise SetupError(
            f"cannot find {' or '.join(missing)}. {install_advice(missing, _distributions())}{alternative}"
        )
    return found["nats-server"], found["redis-server"]


def with_ports_chosen(settings: UpSettings) -> UpSettings:
    """Replace each port of 0 now, so that it can be announced, and stays the same when its program restarts."""
    ports = {name: getattr(settings, name) for name in _PORTS}
    for name, wanted in ports.items():
        if not wanted or name in ("nats_port", "redis_port"):  # the gateway reports on its own ports
            ports[name] = _usable_port(wanted, f"--{name.replace('_', '-')}", set(ports.values()))
    return settings.model_copy(update=ports)


def find_program(name: str) -> str:
    places = os.pathsep.join([os.environ.get("PATH", ""), *_MORE_PLACES])
    return next(filter(None, (shutil.which(each, path=places) for each in _PROGRAMS[name])), "")


def install_advice(missing: list[str], distributions: list[str]) -> str:
    for distribution in distributions:
        if distribution in _INSTALLERS:
            command, packages = _INSTALLERS[distribution]
            return f"Install with: {command} {' '.join(packages[name] for name in missing)}"
    return f"Install from {' and '.join(_ELSEWHERE[name] for name in missing)}"


def _distributions() -> list[str]:
    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release()
        return [release["ID"], *release.get("ID_LIKE", "").split()]
    return []


def _usable_port(wanted: int, flag: str, taken: set[int]) -> int:
    while True:
        try:
            with socket.create_server((LOOPBACK, wanted)) as probe:
                port: int = probe.getsockname()[1]
        except OSError as error:
            raise SetupError(f"cannot use {flag} {wanted}: {os.strerror(error.errno or 0)}") from None
        if wanted or port not in taken:
            return port


def _nats(executable: str, settings: UpSettings, folder: Path, data: Path | None) -> LocalBroker:
    config, address = folder / "nats.conf", f"{LOOPBACK}:{settings.nats_port}"
    # Producers are set up apart from the cluster, so their passwords last as long as its data.
    passwords = {
        user: kept_secret(data / user / "nats.password") if data and is_producer(user) else new_secret()
        for user in nats_users(settings.producer)
    }
    key = kept_storage_key(Path(settings.storage_key_file).expanduser()) if settings.storage_key_file else ""
    store, syncs = (data or folder) / "jetstream", bool(data) and syncs_each_write(executable)
    config.write_text(nats_config(passwords, store, storage_key=key, sync_each_write=syncs, listen=address))
    # Go's idle threads spin, and here the cores are shared with the models.
    environment = {"GOMAXPROCS": str(max(1, usable_cores() // 4))} | dict(os.environ)
    program = Program("nats-server", [executable, "--config", str(config)], environment, folder / "nats.log")
    urls = {user: f"nats://{user}:{quote(password, safe='')}@{address}" for user, password in passwords.items()}
    return LocalBroker(program, settings.nats_port, urls[OPERATOR], urls)


def _redis(executable: str, port: int, folder: Path, data: Path | None) -> LocalBroker:
    password, config = new_secret(), folder / "redis.conf"
    config.write_text(f"{redis_config(password)}bind {LOOPBACK}\nport {port}\nhz 2\n")
    storage = ["--dir", str(data / "redis"), "--appendonly", "yes"] if data else ["--dir", str(folder)]
    program = Program("redis-server", [executable, str(config), *storage], log_file=folder / "redis.log")
    return LocalBroker(program, port, f"redis://:{password}@{LOOPBACK}:{port}")

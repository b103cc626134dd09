"""The nats-server and redis-server of `inferbus up`, on loopback. Passwords and ports last as long as their data."""

import asyncio
import contextlib
import logging
import os
import platform
import secrets
import shutil
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from inferbus.bus.nats_users import OPERATOR
from inferbus.system.errors import SetupError
from inferbus.system.host import usable_cores
from inferbus_cli.launch.broker_configs import (
    kept_secret,
    kept_storage_key,
    nats_config,
    nats_users,
    new_secret,
    redis_config,
)
from inferbus_cli.launch.data_dir import DataDir, syncs_each_write
from inferbus_cli.launch.nats_store import LIMIT_VARIABLE, NatsStore
from inferbus_cli.launch.supervisor import Program
from inferbus_cli.settings.server import LOOPBACK, UpSettings

log = logging.getLogger(__name__)

# Debian puts nats-server in /usr/sbin, which is not on an ordinary user's PATH.
_MORE_PLACES = ("/usr/local/sbin", "/usr/sbin", "/usr/local/bin", "/usr/bin")
_PROGRAMS = {"nats-server": ["nats-server"], "redis-server": ["redis-server", "valkey-server"]}
_INSTALLERS = {  # by distribution: the command, and the package that has each program
    "debian": ("sudo apt-get install", {"nats-server": "nats-server", "redis-server": "redis-server"}),
    "fedora": ("sudo dnf install", {"nats-server": "nats-server", "redis-server": "valkey"}),
    "arch": ("sudo pacman -S", {"nats-server": "nats-server", "redis-server": "valkey"}),
    "alpine": ("sudo apk add", {"nats-server": "nats-server", "redis-server": "redis"}),
}
_GATEWAY_PORTS, _BROKER_PORTS = ("http_port", "grpc_port", "metrics_port"), ("nats_port", "redis_port")
_LASTING_PORTS = range(12000, 20000)  # below those of outgoing connections, so that one is still free after a restart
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


def with_ports_chosen(settings: UpSettings, data: DataDir | None) -> UpSettings:
    """Replace each port of 0 now, so that it can be announced, and stays the same when its program restarts."""
    ports = {name: getattr(settings, name) for name in (*_BROKER_PORTS, *_GATEWAY_PORTS)}
    for name, wanted in ports.items():
        flag, taken = f"--{name.replace('_', '-')}", set(ports.values())
        if name in _BROKER_PORTS and data and not wanted:
            ports[name] = _lasting_port(data.record.broker_ports.get(name, 0), flag, taken)
        elif name in _BROKER_PORTS or not wanted:  # the gateway reports on its own ports
            ports[name] = _usable_port(wanted, flag, taken)
    if data:
        data.record.broker_ports = {name: ports[name] for name in _BROKER_PORTS}
        data.save()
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


def _lasting_port(last: int, flag: str, taken: set[int]) -> int:
    """That of the last run, where added workers and gateways look for it."""
    for port in [last, *secrets.SystemRandom().sample(_LASTING_PORTS, 100)]:
        with contextlib.suppress(SetupError):
            if port and port not in taken and _usable_port(port, flag, taken):
                if last and port != last:
                    log.warning("%s was %d, which is now taken; restart added workers and gateways", flag, last)
                return port
    return _usable_port(0, flag, taken)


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
    passwords = {
        user: kept_secret(data / user / "nats.password") if data else new_secret()
        for user in nats_users(settings.producer)
    }
    key = kept_storage_key(Path(settings.storage_key_file).expanduser()) if settings.storage_key_file else ""
    store, is_recent = (data or folder) / "jetstream", syncs_each_write(executable)
    config.write_text(
        nats_config(
            passwords,
            store,
            storage_key=key,
            sync_each_write=is_recent and bool(data),
            listen=address,
            store_limit_variable=LIMIT_VARIABLE,
        )
    )
    # Go's idle threads spin, and here the cores are shared with the models.
    environment = {"GOMAXPROCS": str(max(1, usable_cores() // 4))} | dict(os.environ)
    urls = {user: f"nats://{user}:{quote(password, safe='')}@{address}" for user, password in passwords.items()}
    disk, command = NatsStore(store, urls[OPERATOR], may_lock_up=not is_recent), [executable, "--config", str(config)]
    program = Program(
        "nats-server", command, environment, folder / "nats.log", new_variables=disk.variables, watch=disk.watch
    )
    return LocalBroker(program, settings.nats_port, urls[OPERATOR], urls)


def _redis(executable: str, port: int, folder: Path, data: Path | None) -> LocalBroker:
    password, config = kept_secret(data / "servers/redis.password") if data else new_secret(), folder / "redis.conf"
    config.write_text(f"{redis_config(password)}bind {LOOPBACK}\nport {port}\nhz 2\n")
    storage = ["--dir", str(data / "redis"), "--appendonly", "yes"] if data else ["--dir", str(folder)]
    program = Program("redis-server", [executable, str(config), *storage], log_file=folder / "redis.log")
    return LocalBroker(program, port, f"redis://:{quote(password, safe='')}@{LOOPBACK}:{port}")

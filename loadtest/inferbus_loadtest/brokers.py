"""The NATS and Redis of a chaos run or a benchmark. Their passwords are in files, since others can read a command."""

import json
from collections.abc import Sequence
from pathlib import Path

from inferbus_loadtest import LOOPBACK
from inferbus_loadtest.members import Member

NATS_USER = "loadtest"


def nats_server(program: str, name: str, folder: Path, port: int, password: str, routes: Sequence[int] = ()) -> Member:
    """With several `routes`, it is a node of a cluster, and listens for the others on the first."""
    stem, account = name.replace(" ", "-"), {"user": NATS_USER, "password": password}
    options: dict[str, object] = {
        "server_name": stem,
        "listen": f"{LOOPBACK}:{port}",
        "authorization": account,
        "jetstream": {"store_dir": str(folder / f"{stem}-jetstream")},
    }
    if len(routes) > 1:
        options["cluster"] = {
            "name": "loadtest",
            "listen": f"{LOOPBACK}:{routes[0]}",
            "authorization": account,
            "routes": [f"nats://{NATS_USER}:{password}@{LOOPBACK}:{route}" for route in routes],
        }
    (config := folder / f"{stem}.conf").write_text(json.dumps(options, indent=1, ensure_ascii=False))
    return Member(name, [program, "--config", str(config)], "Server is ready", folder / f"{stem}.log", port)


def redis_server(program: str, folder: Path, port: int, password: str) -> Member:
    (config := folder / "redis.conf").write_text(f'bind {LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\n')
    return Member("redis", [program, str(config), "--dir", str(folder)], "Ready to accept", folder / "redis.log", port)

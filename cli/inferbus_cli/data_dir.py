"""The folder in which `inferbus up` keeps what must outlive it: jobs, stored models and keys."""

import asyncio
import contextlib
import fcntl
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from inferbus.errors import SetupError
from inferbus.registry import scripts

FORMAT = 1
SYNCS_FROM = (2, 10)  # the first nats-server that can sync each write

_MARKER = "inferbus-format"
_OF_ONE_RUN = ("workers", "revisions", "leases", "totals", "waiting", "sequences", "metrics")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[Path]:
    """Two clusters on one folder would corrupt each other's files."""
    folder = folder.expanduser().absolute()
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker = stack.enter_context((folder / _MARKER).open("a+", errors="replace"))
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for name in ("jetstream", "redis"):
                (folder / name).mkdir(mode=0o700, exist_ok=True)
        except BlockingIOError:
            raise SetupError(f"another `inferbus up` uses --data-dir {folder}; stop it, or name another") from None
        except OSError as error:
            raise SetupError(f"cannot use --data-dir {folder}: {error.strerror}") from None
        marker.seek(0)
        if not (found := marker.read(20).strip()):
            print(FORMAT, file=marker, flush=True)
        elif found != str(FORMAT):
            raise SetupError(f"--data-dir {folder} is in format {found!r}; this release reads format {FORMAT}")
        yield folder


def syncs_each_write(nats_server: str) -> bool:
    said = subprocess.run([nats_server, "--version"], capture_output=True, text=True, check=False).stdout
    version = re.search(r"(\d+)\.(\d+)", said)
    return version is not None and (int(version[1]), int(version[2])) >= SYNCS_FROM


async def forget_last_run(redis_url: str) -> None:
    """The leases of workers that were killed a moment ago would make the new gateway ready too soon."""
    from redis import RedisError
    from redis.asyncio import Redis

    async with Redis.from_url(redis_url) as redis:
        while True:
            with contextlib.suppress(RedisError, OSError):  # it may still be reading its file
                await redis.delete(*(key for key in scripts.KEYS if key.rpartition(":")[2] in _OF_ONE_RUN))
                return
            await asyncio.sleep(0.05)

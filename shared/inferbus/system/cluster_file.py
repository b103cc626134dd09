"""The file in which `inferbus up` leaves its addresses for other commands and for clients."""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

FORMAT = 1


class Cluster(NamedTuple):
    nats: str  # the operator's
    redis: str
    http: str
    producers: Mapping[str, str] = {}  # NATS URLs, by user


def state_folder() -> Path:
    chosen = os.environ.get("XDG_STATE_HOME", "")  # by its standard, a relative one does not count
    return Path(chosen if os.path.isabs(chosen) else Path.home() / ".local/state", "inferbus")


def cluster_file_path() -> Path:
    if chosen := os.environ.get("INFERBUS_CLUSTER_FILE"):
        return Path(chosen)
    return state_folder() / "cluster.json"


@contextmanager
def announced(cluster: Cluster) -> Iterator[Path]:
    """Keep the file while the cluster runs. It holds passwords, so only its owner can read it."""
    path = cluster_file_path()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    fd, draft = tempfile.mkstemp(dir=path.parent)
    with open(fd, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # the lock ends with this process, even if it is killed
        json.dump({"format": FORMAT, **cluster._asdict()}, file)
        file.flush()
        os.replace(draft, path)
        try:
            yield path
        finally:
            with suppress(FileNotFoundError):
                if os.path.samestat(path.stat(), os.fstat(fd)):  # a later cluster may have replaced it
                    path.unlink()


def read_cluster_file() -> Cluster | None:
    """The addresses of the running cluster, if there is one."""
    with suppress(OSError, ValueError, KeyError, TypeError), cluster_file_path().open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            stored = json.load(file)
            return Cluster(*(stored[field] for field in Cluster._fields if field in stored))
    return None

"""The folder in which `inferbus up` keeps what must outlive it: keys, pushed models, rollouts and jobs."""

import contextlib
import fcntl
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pydantic
from pydantic import BaseModel

from inferbus.bus.nats_users import KEYS_STREAM
from inferbus.system.errors import SetupError
from inferbus_cli.launch.broker_configs import write_private
from inferbus_cli.launch.nats_accounts import SERVERS_ACCOUNT

FORMAT = 1
SYNCS_FROM = (2, 10)  # the first nats-server that can sync each write
ALTERNATIVES = "give --data-dir a folder of its own, or --ephemeral to keep nothing"

_MARKER = "inferbus-format"
_RECORD = "inferbus-cluster.json"


class Record(BaseModel):
    """Which cluster a folder belongs to, and what its next run must repeat."""

    repositories: list[set[str]] = []  # each by all its names: as it was given, and with links followed
    first_port: int = 0  # of its gateway; 0 if it takes any free one
    port: int = 0
    started_at: float = 0
    broker_ports: dict[str, int] = {}  # by setting
    load_model: list[str] = []  # its flags, when it last ran with --model-control-mode=explicit
    must_enable_keys: bool = False  # it must demand keys, and its brokers are yet to be told


class DataDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.record = Record.model_validate_json((path / _RECORD).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            self.record = Record()
        except (OSError, pydantic.ValidationError) as error:
            problem = error.strerror if isinstance(error, OSError) else "it is damaged"
            raise SetupError(
                f"cannot read {path / _RECORD}: {problem}; remove it, and give --data-dir {path}"
            ) from None

    def save(self) -> None:
        write_private(self.path / _RECORD, self.record.model_dump_json(indent=1))

    def has_run(self) -> bool:
        return any(self.path.glob("redis/*"))

    def has_had_keys(self) -> bool:
        mark = self.path / "jetstream/jetstream" / SERVERS_ACCOUNT / "streams" / KEYS_STREAM
        return self.record.must_enable_keys or mark.exists()

    def holds_anything(self) -> bool:
        """Pushes, jobs and a copy of each rollout are messages in JetStream's files."""
        has_messages = any(block.stat().st_size for block in self.path.glob("jetstream/**/*.blk"))
        return has_messages or self.has_had_keys() or any(self.path.glob("producer-*"))

    def is_in_use(self) -> bool:
        with contextlib.suppress(FileNotFoundError), (self.path / _MARKER).open() as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[DataDir]:
    """Two clusters on one folder would corrupt each other's files."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker = stack.enter_context((folder / _MARKER).open("a+", errors="replace"))
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for name in ("jetstream", "redis"):
                (folder / name).mkdir(mode=0o700, exist_ok=True)
        except BlockingIOError:
            raise SetupError(f"another `inferbus up` keeps its state in {folder}; stop it, {ALTERNATIVES}") from None
        except OSError as error:
            raise SetupError(f"cannot keep state in {folder}: {error.strerror}; {ALTERNATIVES}") from None
        marker.seek(0)
        if not (found := marker.read(20).strip()):
            print(FORMAT, file=marker, flush=True)
        elif found != str(FORMAT):
            raise SetupError(f"the state in {folder} is in format {found!r}; this release reads format {FORMAT}")
        yield DataDir(folder)


def syncs_each_write(nats_server: str) -> bool:
    said = subprocess.run([nats_server, "--version"], capture_output=True, text=True, check=False).stdout
    version = re.search(r"(\d+)\.(\d+)", said)
    return version is not None and (int(version[1]), int(version[2])) >= SYNCS_FROM

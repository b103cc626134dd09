"""Closed loops made by wrk and h2load. They share the cores with the server, and Python would take too much of them."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from shutil import which

from inferbus.system.errors import SetupError
from inferbus.system.host import usable_cores
from inferbus_loadtest.members import output_of
from inferbus_loadtest.perf.loops import percentile

ANSWER_PATIENCE_S = 60
GRPC_CONNECTIONS = 4
CORES_A_THREAD = 4

_PACKAGES = {"wrk": "wrk", "h2load": "nghttp2-client"}


@dataclass(frozen=True)
class Replies:
    count: int
    seconds: float
    mean_ms: float
    p50_ms: float
    p99_ms: float

    @classmethod
    def of(cls, latencies_ms: list[float], seconds: float) -> "Replies":
        ordered = sorted(latencies_ms)
        mean_ms = sum(ordered) / max(1, len(ordered))
        return cls(len(ordered), seconds, mean_ms, percentile(ordered, 50), percentile(ordered, 99))

    @property
    def clients_served(self) -> float:
        """By Little's law. A client that is never answered is in no latency and no error, and shows only here."""
        return self.count / self.seconds * self.mean_ms / 1000


def require(*programs: str) -> None:
    if missing := [name for name in programs if not which(name)]:
        packages = " ".join(_PACKAGES[name] for name in missing)
        raise SetupError(f"cannot find {' or '.join(missing)}. On Debian or Ubuntu: sudo apt-get install {packages}")


async def wrk(origin: str, messages: Sequence[bytes], clients: int, seconds: int, folder: Path) -> Replies:
    """Each client has a connection of its own."""
    (file := folder / "messages").write_bytes(b"".join(b"%d\n%b" % (len(each), each) for each in messages))
    flags = [f"--threads={_threads(clients)}", f"--connections={clients}", f"--duration={seconds}s"]
    flags += [f"--timeout={ANSWER_PATIENCE_S}s", f"--script={Path(__file__).with_name('replay.lua')}"]
    totals = json.loads((await output_of(["wrk", *flags, origin, "--", str(file)])).splitlines()[-1])
    if totals["refused"] or totals["lost"]:
        raise SetupError(f"{totals['refused']} requests got an error, and {totals['lost']} met a broken connection")
    return Replies(totals["replies"], totals["us"] / 1e6, *(totals[f"{x}_us"] / 1000 for x in ("mean", "p50", "p99")))


async def h2load(url: str, message: bytes, clients: int, seconds: int, folder: Path) -> Replies:
    """Calls the gRPC method at `url`. It cannot tell an answer from an error, which has the status 200 too."""
    body, log = folder / "message", folder / "replies.tsv"
    body.write_bytes(b"\0" + len(message).to_bytes(4) + message)
    log.write_text("")  # it appends
    connections = math.gcd(clients, GRPC_CONNECTIONS)
    flags = [f"--threads={_threads(connections)}", f"--clients={connections}", f"--duration={seconds}"]
    flags += [f"--max-concurrent-streams={clients // connections}", f"--data={body}", f"--log-file={log}"]
    await output_of(["h2load", *flags, "--header=content-type: application/grpc", "--header=te: trailers", url])
    rows = [line.split("\t") for line in log.read_text().splitlines()]
    if failed := sum(status != "200" for _, status, _ in rows):
        raise SetupError(f"{failed} of {len(rows)} calls were reset or refused")
    return Replies.of([int(us) / 1000 for _, _, us in rows], seconds)


def _threads(connections: int) -> int:
    """They get equal numbers of connections."""
    return math.gcd(connections, max(1, usable_cores() // CORES_A_THREAD))

"""A second host on this machine: a network namespace, joined to this one by a cable."""

import contextlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from inferbus.system.errors import SetupError


class OtherHost(NamedTuple):
    near_address: str  # this host's, on the cable
    prefix: list[str]  # runs a command over there

    def hiding(self, *folders: Path) -> list[str]:
        """A prefix whose command finds these folders, and shared memory, empty."""
        covers = [f"mount -t tmpfs none {shlex.quote(str(folder))}" for folder in (*folders, Path("/dev/shm"))]
        return [*self.prefix, "unshare", "--mount", "--ipc", "sh", "-c", " && ".join([*covers, 'exec "$@"']), "sh"]


@contextlib.contextmanager
def other_host() -> Iterator[OtherHost]:
    name, subnet = f"ib{os.getpid()}", f"10.213.{os.getpid() % 250}"
    ip = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if not ip or subprocess.run([ip, "netns", "add", name], capture_output=True).returncode:
        raise SetupError("making a second host needs root and iproute2")
    try:
        for line in (
            f"link add {name} type veth peer name cable netns {name}",
            f"address add {subnet}.1/30 dev {name}",
            f"link set {name} up",
            f"-n {name} address add {subnet}.2/30 dev cable",
            f"-n {name} link set cable up",
        ):
            subprocess.run([ip, *line.split()], check=True)
        yield OtherHost(f"{subnet}.1", [ip, "netns", "exec", name])
    finally:
        subprocess.run([ip, "netns", "delete", name], check=True)

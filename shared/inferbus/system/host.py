"""What this process may use of its machine, and how it ends with its parent."""

import contextlib
import ctypes
import math
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    """The cores in this process's affinity mask, or fewer if a container's quota says so."""
    cores = len(os.sched_getaffinity(0))
    version_1 = [word for name in ("quota", "period") for word in _words(cgroups / f"cpu/cpu.cfs_{name}_us")]
    for limit in (*_limits(cgroups, "cpu.max"), version_1):
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return cores


def usable_memory_bytes(cgroups: Path = _CGROUPS) -> int:
    limits = (*_limits(cgroups, "memory.max"), _words(cgroups / "memory/memory.limit_in_bytes"))
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(limit[0]) for limit in limits if limit and limit[0].isdigit())])


def die_with_parent(parent_pid: int) -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def tethered(command: Sequence[str]) -> list[str]:
    """For a command that cannot call `die_with_parent` itself. Threads would make `preexec_fn` unsafe."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"was ended by signal {-returncode} ({signal.strsignal(-returncode)})"


def _limits(cgroups: Path, filename: str) -> Iterator[list[str]]:
    """A limit on any group above this process's own binds it too."""
    own = next((word[4:] for word in _words(Path("/proc/self/cgroup")) if word.startswith("0::/")), "")
    for group in (Path(own), *Path(own).parents):
        yield _words(cgroups / group / filename)


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    os.execvp(sys.argv[2], sys.argv[2:])

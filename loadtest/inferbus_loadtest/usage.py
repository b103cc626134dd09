"""What a server's processes use together."""

import contextlib
import os
from collections.abc import Iterable

import psutil


def family_of(pid: int) -> list[psutil.Process]:
    """The process, then its descendants. Empty once it has ended."""
    try:
        own = psutil.Process(pid)
        return [own, *own.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def cpu_s(processes: Iterable[psutil.Process]) -> float:
    """With that of their children that have ended."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def memory_bytes(processes: Iterable[psutil.Process]) -> int:
    """Their proportional set size, as if they were alone on the machine.

    The kernel's own figure divides a library among all who map it, and so falls when another Python runs beside them.
    """
    total, files = 0, dict[str, int]()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            try:
                mappings = process.memory_maps()
            except psutil.AccessDenied:  # another user's, or one that holds credentials
                total += process.memory_info().rss
                continue
            for mapping in mappings:
                if os.path.isfile(mapping.path):
                    total += mapping.anonymous
                    files[mapping.path] = max(files.get(mapping.path, 0), mapping.rss - mapping.anonymous)
                else:
                    total += mapping.pss
    return total + sum(files.values())

"""Mappings that a thread unmaps if they are large. Giving 1 GiB back takes the kernel a fifth of a second."""

import mmap
import os
import queue
import threading
from collections.abc import Callable
from functools import cache

LARGE_BYTES = 32 * 2**20


_dropped: queue.SimpleQueue[mmap.mmap] = queue.SimpleQueue()


class _LargeMapping(mmap.mmap):
    def __del__(self, hand_over: Callable[[mmap.mmap], None] = _dropped.put) -> None:  # globals may be gone at exit
        hand_over(self)


def new_mapping(fd: int, length: int, private: bool) -> mmap.mmap:
    """Of a file, or with -1 for `fd`, of fresh memory."""
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    if length < LARGE_BYTES:
        return mmap.mmap(fd, length, flags)
    _start_unmapping(os.getpid())
    return _LargeMapping(fd, length, flags)


@cache
def _start_unmapping(_pid: int) -> None:
    """Once in each process, since a fork has no threads."""

    def unmap() -> None:
        while True:
            _dropped.get().close()

    threading.Thread(target=unmap, name="unmap", daemon=True).start()

"""A bounded pool of memfds. They need no room in /dev/shm, and vanish with the last process that holds them."""

import mmap
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from inferbus.errors import Code, InferError
from inferbus.host import usable_memory_bytes
from inferbus.memory.segments import Segment, Shared

SHARE_FROM_BYTES = 128 * 1024  # smaller tensors are cheaper to copy
MAX_IDLE_BYTES = 256 * 2**20


class _Block(NamedTuple):
    fd: int
    mapping: mmap.mmap


class Pool:
    """Thread-safe: a lease ends on whichever thread drops it."""

    def __init__(self, limit_bytes: int | None = None) -> None:
        self.limit_bytes = limit_bytes or usable_memory_bytes() // 2
        self.leased_bytes = 0
        self._idle: list[_Block] = []  # most recently used last
        self._idle_bytes = 0
        self._lock = threading.RLock()  # the garbage collector may end a lease while it is held

    def allocate(self, length: int) -> Shared:
        shared, charge = self.allocate_unfilled(length)
        charge(length)
        return shared

    def allocate_unfilled(self, length: int) -> tuple[Shared, Callable[[int], None]]:
        """Also give what to tell of each piece as it is filled. A client that only announces a size takes no room."""
        capacity, charged = max(1 << (length - 1).bit_length(), mmap.PAGESIZE), [0]
        with self._lock:
            self._check_room(length)
            block = self._take_idle(capacity) or _create_block(capacity)
        segment = Segment(block.fd, block.mapping, partial(self._put_back, block, charged))
        return Shared(segment, 0, length), partial(self._charge, charged)

    def share(self, data: bytes | memoryview) -> Shared:
        shared = self.allocate(len(data))
        shared.view()[:] = data
        return shared

    def _charge(self, charged: list[int], length: int) -> None:
        with self._lock:
            self._check_room(length)
            self.leased_bytes += length
            charged[0] += length

    def _check_room(self, length: int) -> None:
        if self.leased_bytes + length > self.limit_bytes:
            raise InferError(
                Code.UNAVAILABLE,
                f"no room for a tensor of {length} bytes: {self.leased_bytes} of {self.limit_bytes} bytes of "
                "tensor memory are in use; retry later, or raise --tensor-memory-bytes",
            )

    def _take_idle(self, capacity: int) -> _Block | None:
        for block in self._idle[::-1]:
            if len(block.mapping) == capacity and block in self._idle:
                self._idle.remove(block)
                self._idle_bytes -= capacity
                return block
        return None

    def _put_back(self, block: _Block, charged: list[int], reusable: bool) -> None:
        with self._lock:
            self.leased_bytes -= charged[0]
            if not reusable or len(block.mapping) > MAX_IDLE_BYTES:
                os.close(block.fd)
                return
            self._idle.append(block)
            self._idle_bytes += len(block.mapping)
            while self._idle_bytes > MAX_IDLE_BYTES:
                oldest = self._idle.pop(0)
                self._idle_bytes -= len(oldest.mapping)
                os.close(oldest.fd)


def _create_block(capacity: int) -> _Block:
    fd = None
    try:
        fd = os.memfd_create("inferbus-tensor")
        os.ftruncate(fd, capacity)
        return _Block(fd, mmap.mmap(fd, capacity))
    except OSError as error:
        if fd is not None:
            os.close(fd)
        raise InferError(Code.UNAVAILABLE, f"cannot get {capacity} bytes of shared memory: {error}") from None

"""A bounded pool of memfds. They need no room in /dev/shm, and vanish with the last process that holds them."""

import mmap
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from inferbus.protocol.segments import Readers, Segment, Shared
from inferbus.system.errors import Code, InferError
from inferbus.system.host import usable_memory_bytes
from inferbus.system.mappings import new_mapping

SHARE_FROM_BYTES = 128 * 1024  # smaller tensors are cheaper to copy
MAX_IDLE_BYTES = 256 * 2**20
POISON_VARIABLE = "INFERBUS_POISON_TENSORS"  # overwrites released blocks, so that a late reader shows at once
POISON = 0xDB


class _Block(NamedTuple):
    fd: int
    mapping: mmap.mmap
    tenant: str | None


class Pool:
    """A block only ever holds one tenant's tensors. With None for the tenant, it is used once.

    Thread-safe: a lease ends on whichever thread drops it.
    """

    def __init__(self, limit_bytes: int | None = None) -> None:
        self.limit_bytes = limit_bytes or usable_memory_bytes() // 2
        self.leased_bytes = 0
        self._idle: list[_Block] = []  # most recently used last
        self._idle_bytes = 0
        self._poisons = bool(os.environ.get(POISON_VARIABLE))
        self._lock = threading.RLock()  # the garbage collector may end a lease while it is held

    def allocate(self, length: int, tenant: str | None) -> Shared:
        shared, charge = self.allocate_unfilled(length, tenant)
        charge(length)
        return shared

    def allocate_unfilled(self, length: int, tenant: str | None) -> tuple[Shared, Callable[[int], None]]:
        """Also give what to tell of each piece as it is filled. A client that only announces a size takes no room."""
        capacity, charged = max(1 << (length - 1).bit_length(), mmap.PAGESIZE), [0]
        with self._lock:
            self._check_room(length)
            block = self._take_idle(capacity, tenant) or _create_block(capacity, tenant)
        readers = Readers(partial(self._put_back, block, length))
        segment = Segment(block.fd, block.mapping, partial(self._uncharge, charged), readers)
        return Shared(segment, 0, length), partial(self._charge, charged)

    def share(self, data: bytes | memoryview, tenant: str | None) -> Shared:
        shared = self.allocate(len(data), tenant)
        shared.view()[:] = data
        return shared

    def _charge(self, charged: list[int], length: int) -> None:
        with self._lock:
            self._check_room(length)
            self.leased_bytes += length
            charged[0] += length

    def _uncharge(self, charged: list[int]) -> None:
        with self._lock:
            self.leased_bytes -= charged[0]

    def _check_room(self, length: int) -> None:
        if self.leased_bytes + length > self.limit_bytes:
            raise InferError(
                Code.UNAVAILABLE,
                f"no room for a tensor of {length} bytes: {self.leased_bytes} of {self.limit_bytes} bytes of "
                "tensor memory are in use; retry later, or raise --tensor-memory-bytes",
            )

    def _take_idle(self, capacity: int, tenant: str | None) -> _Block | None:
        for block in self._idle[::-1]:
            if len(block.mapping) == capacity and block.tenant == tenant and block in self._idle:
                self._idle.remove(block)
                self._idle_bytes -= capacity
                return block
        return None

    def _put_back(self, block: _Block, length: int, released: bool) -> None:
        if not released or block.tenant is None or len(block.mapping) > MAX_IDLE_BYTES:
            os.close(block.fd)
            return
        if self._poisons:
            block.mapping[:length] = bytes([POISON]) * length
        with self._lock:
            self._idle.append(block)
            self._idle_bytes += len(block.mapping)
            while self._idle_bytes > MAX_IDLE_BYTES:
                oldest = self._idle.pop(0)
                self._idle_bytes -= len(oldest.mapping)
                os.close(oldest.fd)


def _create_block(capacity: int, tenant: str | None) -> _Block:
    fd = None
    try:
        fd = os.memfd_create("inferbus-tensor")
        os.ftruncate(fd, capacity)
        return _Block(fd, new_mapping(fd, capacity, private=False), tenant)
    except OSError as error:
        if fd is not None:
            os.close(fd)
        raise InferError(Code.UNAVAILABLE, f"cannot get {capacity} bytes of shared memory: {error}") from None

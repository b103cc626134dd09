"""Shared memory, and who may still read it.

A block is filled again only once every reader has let go of it. In this process, each view is a reference that keeps
its segment alive. Another process counts as a reader from the moment it is given the descriptor until it says that it
has finished. So a path that forgets to say so costs an allocation, and never an answer.
"""

import mmap
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import numpy as np
from msgspec import Meta, Struct

from inferbus.system.mappings import new_mapping

# Names a process, perhaps after its NATS user and a dot. It is safe in a subject.
Token = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}(\.[A-Za-z0-9_-]{1,64})?\Z")]
Key = Annotated[bytes, Meta(min_length=1, max_length=64)]

OnEnd = Callable[[bool], object]  # told whether every reader released the memory

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class Lease:
    """Ends when its last reference goes, on whichever thread drops it."""

    __slots__ = ("_on_end",)

    def __init__(self, on_end: Callable[[], object]) -> None:
        self._on_end = on_end

    def __del__(self) -> None:
        self._on_end()


class Readers:
    """The other processes that hold a segment's memory. Whoever waits for their releases keeps this alive."""

    __slots__ = ("_count", "_forks", "_on_end")

    def __init__(self, on_end: OnEnd) -> None:
        self._count = 0
        self._forks = _forks
        self._on_end = on_end

    def add(self) -> None:
        self._count += 1

    def release(self) -> None:
        self._count -= 1

    def __del__(self) -> None:
        self._on_end(not self._count and self._forks == _forks)  # a forked child reads whatever was mapped


class _LeasedBytes(np.ndarray):
    lease: Lease


class Segment(Lease):
    """This process's lease on a memfd."""

    __slots__ = ("_fd", "_mapping", "readers")

    def __init__(self, fd: int, mapping: mmap.mmap | None, on_dropped: Callable[[], object], readers: Readers) -> None:
        super().__init__(on_dropped)
        self.readers = readers
        self._fd = fd
        self._mapping = mapping

    @classmethod
    def received(cls, fd: int, on_end: OnEnd = lambda _released: None) -> "Segment":
        """Take over a descriptor from another process. Writes to its views stay in this one."""
        return cls(fd, None, partial(os.close, fd), Readers(on_end))

    def export_fd(self) -> int:
        """The only way to the descriptor, so that no process gets it uncounted."""
        self.readers.add()
        return self._fd

    def view(self, offset: int, length: int) -> memoryview:
        if self._mapping is None:
            self._mapping = new_mapping(self._fd, os.fstat(self._fd).st_size, private=True)
        leased = _LeasedBytes(length, np.uint8, self._mapping, offset)
        leased.lease = self
        return leased.data


class Shared:
    """Bytes in shared memory that this process can map."""

    # Not a dataclass: the wire encoder would pack its fields instead of asking for its bytes.
    __slots__ = ("length", "offset", "segment")

    def __init__(self, segment: Segment, offset: int, length: int) -> None:
        self.segment = segment
        self.offset = offset
        self.length = length

    def __len__(self) -> int:
        return self.length

    def view(self) -> memoryview:
        return self.segment.view(self.offset, self.length)

    def part(self, start: int, length: int) -> "Shared":
        return Shared(self.segment, self.offset + start, length)


def view_of(data: bytes | memoryview | Shared) -> bytes | memoryview:
    return data.view() if isinstance(data, Shared) else data


class Handle(Struct, array_like=True, dict=True):
    """Bytes that another process holds until they are fetched."""

    owner: Token
    key: Key
    length: Annotated[int, Meta(gt=0, lt=2**62)]
    if TYPE_CHECKING:
        lease: Lease | None = None  # keeps a reply's export open; no part of a message

    def __len__(self) -> int:
        return self.length

"""Leases on shared memory.

A lease ends when its last reference goes, and every view of a segment is such a reference. So memory is never
reused under a reader in this process. A reader elsewhere that may not have finished is reported with `spoil`.
"""

import mmap
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import numpy as np
from msgspec import Meta, Struct

# Names a process, perhaps after its NATS user and a dot. It is safe in a subject.
Token = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}(\.[A-Za-z0-9_-]{1,64})?\Z")]
Key = Annotated[bytes, Meta(min_length=1, max_length=64)]


class Lease:
    __slots__ = ("__weakref__", "_on_end", "_parent", "reusable")

    def __init__(self, on_end: Callable[[bool], object] | None = None, parent: "Lease | None" = None) -> None:
        self.reusable = True
        self._on_end = on_end
        self._parent = parent

    def spoil(self) -> None:
        """Have the owner discard this memory instead of filling it again."""
        self.reusable = False
        if self._parent is not None:
            self._parent.spoil()

    def __del__(self) -> None:
        if self._on_end is not None:
            self._on_end(self.reusable)


class _LeasedBytes(np.ndarray):
    lease: Lease


class Segment(Lease):
    """A lease on a memfd."""

    __slots__ = ("_mapping", "fd")

    def __init__(
        self, fd: int, mapping: mmap.mmap | None, on_end: Callable[[bool], object], parent: Lease | None = None
    ) -> None:
        super().__init__(on_end, parent)
        self.fd = fd
        self._mapping = mapping

    @classmethod
    def received(cls, fd: int, parent: Lease | None = None) -> "Segment":
        """Take over a descriptor from another process. Writes to its views stay in this one."""
        return cls(fd, None, lambda _reusable: os.close(fd), parent)

    def view(self, offset: int, length: int) -> memoryview:
        if self._mapping is None:
            self._mapping = mmap.mmap(self.fd, 0, access=mmap.ACCESS_COPY)
        leased = _LeasedBytes(length, np.uint8, self._mapping, offset)
        leased.lease = self
        return leased.data


class Shared:
    """Bytes in shared memory that this process can map."""

    # Not a dataclass: the wire encoder would pack its fields instead of asking for its bytes.
    __slots__ = ("lease", "length", "offset")

    def __init__(self, lease: Segment, offset: int, length: int) -> None:
        self.lease = lease
        self.offset = offset
        self.length = length

    def __len__(self) -> int:
        return self.length

    def view(self) -> memoryview:
        return self.lease.view(self.offset, self.length)

    def part(self, start: int, length: int) -> "Shared":
        return Shared(self.lease, self.offset + start, length)


def view_of(data: bytes | memoryview | Shared) -> bytes | memoryview:
    return data.view() if isinstance(data, Shared) else data


class Handle(Struct, array_like=True, dict=True):
    """Bytes that another process holds until they are fetched."""

    owner: Token
    key: Key
    length: Annotated[int, Meta(gt=0, lt=2**62)]
    if TYPE_CHECKING:
        lease: Lease = Lease()  # set by the receiver; no part of a message

    def __len__(self) -> int:
        return self.length

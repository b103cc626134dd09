"""Named numbers in a memfd, which the processes of a group add to at once."""

import fcntl
import hashlib
import os

_BYTES = 8


class SharedCounters:
    """A name's hash is its place in a sparse file. The kernel lifts the lock of a process that dies."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def add(self, name: str, amount: int) -> int:
        place = _BYTES * int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=5).digest())
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, _BYTES, place)
        try:
            total = int.from_bytes(os.pread(self._descriptor, _BYTES, place)) + amount
            os.pwrite(self._descriptor, total.to_bytes(_BYTES), place)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, _BYTES, place)
        return total

"""What the copy streams and instances of every runtime have in common."""

import queue
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import numpy as np

from inferbus.protocol.arrays import Array
from inferbus_workers.backends.joining import concatenate

T = TypeVar("T")


class FreeList(Generic[T]):
    """Lends each of its members to one thread at a time."""

    def __init__(self, members: Iterable[T]) -> None:
        self._free: queue.SimpleQueue[T] = queue.SimpleQueue()
        for member in members:
            self._free.put(member)

    @contextmanager
    def take(self) -> Iterator[T]:
        member = self._free.get()
        try:
            yield member
        finally:
            self._free.put(member)


def gather(empty: Callable[[tuple[int, ...], np.dtype], Array], arrays: list[Array]) -> Array:
    """Join the requests' arrays in memory that `empty` gives, so that each byte is copied once on the host."""
    first = arrays[0]
    if first.dtype == object:
        return concatenate(arrays)
    if len(arrays) == 1:  # which may be a scalar
        np.copyto(joined := empty(first.shape, first.dtype), first)
        return joined
    return np.concatenate(arrays, out=empty((sum(map(len, arrays)), *first.shape[1:]), first.dtype))

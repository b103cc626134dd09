"""A GPU through CuPy: its memory, and the streams that carry batches to it and back."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from inferbus.protocol.arrays import Array
from inferbus.system.errors import LoadError, install_command
from inferbus_workers.backends.base import Arrays, ModelSpec
from inferbus_workers.backends.cuda.copy_streams import FreeList, gather
from inferbus_workers.backends.cuda.settings import file_for, no_such_gpu, read_settings
from inferbus_workers.backends.joining import concatenate

try:
    from cupy import cuda
except ImportError as error:
    raise LoadError(f"this backend needs CuPy on a GPU ({error}); run: {install_command('cuda')}") from None


class OnDevice(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Buffers:
    """Device memory for tensors, by name. Allocating stalls the whole device, so a buffer is kept, and only grows."""

    def __init__(self) -> None:
        self._memory: dict[str, Any] = {}

    def reserve(self, name: str, size: int) -> int:
        """Gives an address that is aligned to 256 bytes, and never null. It holds until the name is reserved again."""
        if name not in self._memory or self._memory[name].size < size:
            if self._memory.pop(name, None) is not None:
                size += size // 4  # what has grown will grow again
            self._memory[name] = cuda.Memory(max(size, 1))
        return int(self._memory[name].ptr)

    def place(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> OnDevice:
        return OnDevice(self.reserve(name, math.prod(shape) * dtype.itemsize), shape, dtype)

    def like(self, tensors: Mapping[str, OnDevice]) -> dict[str, OnDevice]:
        return {name: self.place(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


class Stream:
    def __init__(self, priority: int, spins: bool) -> None:
        self._stream = cuda.Stream(non_blocking=True, priority=priority)
        self._done = cuda.Event(block=not spins, disable_timing=True)
        self.handle: int = self._stream.ptr

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Wait for the work that the block enqueues; also if it fails, since that work's memory is then freed."""
        try:
            yield
        finally:
            self._done.record(self._stream)
            self._done.synchronize()

    def copy(self, target: int, source: int, size: int, kind: int) -> None:
        if size:
            cuda.runtime.memcpyAsync(target, source, size, kind, self.handle)

    def copy_within(self, targets: Mapping[str, OnDevice], sources: Mapping[str, OnDevice]) -> None:
        for name, target in targets.items():
            self.copy(target.address, sources[name].address, target.nbytes, cuda.runtime.memcpyDeviceToDevice)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` does as a CUDA graph, and give what launches it."""
        self._stream.begin_capture()
        try:
            enqueue()
        finally:
            graph = self._stream.end_capture()
        return partial(graph.launch, self._stream)


class CopyStream:
    def __init__(self, stream: Stream, empty: Callable[[tuple[int, ...], np.dtype], Array]) -> None:
        self.inputs, self.outputs = Buffers(), Buffers()
        self._stream = stream
        self._empty = empty

    def upload(self, arrays: Arrays) -> dict[str, OnDevice]:
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        placed = {name: self.inputs.place(name, array.shape, array.dtype) for name, array in arrays.items()}
        with self._stream.finishing():
            for name, array in arrays.items():
                self._stream.copy(
                    placed[name].address, array.ctypes.data, array.nbytes, cuda.runtime.memcpyHostToDevice
                )
        return placed

    def download(self, tensors: Mapping[str, OnDevice]) -> Arrays:
        arrays = {name: self._empty(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        with self._stream.finishing():
            for name, array in arrays.items():
                self._stream.copy(
                    array.ctypes.data, tensors[name].address, array.nbytes, cuda.runtime.memcpyDeviceToHost
                )
        return arrays


class Device:
    """One model's use of one GPU."""

    def __init__(self, spec: ModelSpec) -> None:
        assert spec.gpu is not None
        self.ordinal = spec.gpu
        self.settings = read_settings(spec.config)
        try:
            self.enter()
            digits = cuda.Device(self.ordinal).compute_capability
        except cuda.runtime.CUDARuntimeError as error:
            raise no_such_gpu(spec, "CuPy", error) from None
        self.file = file_for(spec, f"{digits[:-1]}.{digits[-1]}")
        self.pinned = partial(_pinned, cuda.PinnedMemoryPool())
        empty = self.pinned if self.settings.pins_outputs else np.empty
        self.copy_streams = FreeList(CopyStream(self.new_stream(), empty) for _ in range(spec.lanes))

    def enter(self) -> None:
        """The current device belongs to a thread, so it is set for each batch."""
        cuda.runtime.setDevice(self.ordinal)

    def new_stream(self) -> Stream:
        return Stream(self.settings.stream_priority, self.settings.spins)

    def join(self, arrays: list[Array]) -> Array:
        return gather(self.pinned, arrays) if self.settings.pins_inputs else concatenate(arrays)


def _pinned(pool: Any, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """An empty array, whose memory goes back to the pool when the last view of it is dropped."""
    size = math.prod(shape) * dtype.itemsize
    return np.frombuffer(pool.malloc(max(size, 1)), np.uint8, size).view(dtype).reshape(shape)

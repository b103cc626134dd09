"""Triton's CUDA shared memory. As with system memory, tensors are copied in and out. It has not run on a GPU."""

import contextlib
import ctypes
import importlib
import importlib.util
import logging
from functools import cache
from typing import Any

import numpy as np

from inferbus.system.errors import Code, InferError, install_command, invalid, quoted

log = logging.getLogger(__name__)

HANDLE_BYTES = 64


@cache
def has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


class CudaMemory:
    """A client's allocation. Opening the first one imports CuPy and starts CUDA, so it is done off the event loop."""

    def __init__(self, region: str, handle: bytes, device: int, size: int) -> None:
        self._region, self._device, self._address = quoted(region), device, 0
        if not has_cupy():
            fix = f"use system shared memory, or run: {install_command('cuda')}"
            raise InferError(Code.UNIMPLEMENTED, f"region {self._region} is CUDA memory, which needs CuPy; {fix}")
        if len(handle) != HANDLE_BYTES:
            raise invalid(f"region {self._region} has a raw_handle of {len(handle)} bytes; expected {HANDLE_BYTES}")
        try:
            self._cuda: Any = importlib.import_module("cupy").cuda
            self._cuda.runtime.setDevice(device)
            self._stream = self._cuda.Stream(non_blocking=True)
            self._address = self._cuda.runtime.ipcOpenMemHandle(handle)
            log.debug("opened the CUDA memory of region %s", self._region)
            found = _bytes_from(self._address)
        except (ImportError, OSError, RuntimeError, OverflowError) as error:
            problem = f"cannot open the CUDA memory of region {self._region} on GPU {device}: {error}"
            raise invalid(f"{problem}; client and server must share that GPU and their IPC namespace") from None
        if size > found:  # what follows may be another client's
            self.release()
            raise invalid(f"region {self._region} has a byte_size of {size}, beyond the end of its memory at {found}")

    def read_into(self, view: memoryview, start: int) -> None:
        self._copy(_address_of(view), self._at(start), len(view), self._cuda.runtime.memcpyDeviceToHost)

    def write(self, view: memoryview, start: int) -> None:
        self._copy(self._at(start), _address_of(view), len(view), self._cuda.runtime.memcpyHostToDevice)

    def release(self) -> None:
        """At once, even under a running request, since the client may now free the memory."""
        address, self._address = self._address, 0
        if address:
            with contextlib.suppress(RuntimeError):
                self._cuda.runtime.setDevice(self._device)
                self._cuda.runtime.ipcCloseMemHandle(address)
                log.debug("closed the CUDA memory of region %s", self._region)

    __del__ = release  # for a registration that is given up

    def _at(self, start: int) -> int:
        if not self._address:
            raise invalid(f"region {self._region} was unregistered while this request ran")
        return self._address + start

    def _copy(self, target: int, source: int, size: int, kind: int) -> None:
        if not size:
            return
        try:
            self._cuda.runtime.setDevice(self._device)
            self._cuda.runtime.memcpyAsync(target, source, size, kind, self._stream.ptr)
            self._stream.synchronize()
        except RuntimeError as error:
            raise InferError(Code.INTERNAL, f"cannot copy to or from region {self._region}: {error}") from None


def _bytes_from(address: int) -> int:
    """To the end of its allocation. Only the driver tells this, and CuPy does not wrap the call."""
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    query = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
    if status := query(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)):
        raise RuntimeError(f"cuMemGetAddressRange failed with error {status}")
    return base.value + size.value - address


def _address_of(view: memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data

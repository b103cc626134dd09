"""What the fake libraries share: a device's memory, which is really the host's, and its streams."""

import ctypes
import itertools
import os
import threading
import time
import weakref

import numpy as np

ALIGNMENT = 256
COMPUTE_CAPABILITY = "90"

streams = weakref.WeakValueDictionary()  # by handle
handles = itertools.count(16)
blocks = {}  # the size of each allocation, by its address
loans = {}  # of pinned memory from a pool: a token for each, by its address
capturer = None  # a thread that may at any time be capturing in CUDA's global mode
_state = threading.local()
_lost = False


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(
            {
                1: "cudaErrorInvalidValue: invalid argument",
                2: "cudaErrorMemoryAllocation: out of memory",
                100: "cudaErrorNoDevice: no CUDA-capable device is detected",
                101: "cudaErrorInvalidDevice: invalid device ordinal",
                400: "cudaErrorInvalidResourceHandle: invalid resource handle",
                700: "cudaErrorIllegalAddress: an illegal memory access was encountered",
                900: "cudaErrorStreamCaptureUnsupported: operation not permitted when stream is capturing",
                901: "cudaErrorStreamCaptureInvalidated: operation failed due to a previous error during capture",
            }[status]
        )


def note(event):
    """Tell a test in another process what the device did."""
    if path := os.environ.get("FAKE_CUDA_JOURNAL"):
        with open(path, "a") as journal:
            print(event, file=journal)


def pass_gate():
    """Compute lasts for as long as the file FAKE_CUDA_BUSY exists."""
    while os.path.exists(os.environ.get("FAKE_CUDA_BUSY", "")):
        time.sleep(0.01)


def count():
    if not (devices := int(os.environ.get("FAKE_CUDA_DEVICES", 2))):
        raise CUDARuntimeError(100)
    return devices


def current():
    return getattr(_state, "device", 0)


def choose(device):
    if not 0 <= device < count():
        raise CUDARuntimeError(101)
    _state.device = device


def require_sound():
    if _lost:
        raise CUDARuntimeError(700)


def require_may_allocate():
    require_sound()
    if capturer not in (None, threading.current_thread()):
        raise CUDARuntimeError(900)


def lose():
    global _lost
    _lost = True
    require_sound()


def rubbish(size):
    raw = np.full(size + ALIGNMENT, 0xA5, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:size]


class Block:
    """An allocation, of at most FAKE_CUDA_LARGEST bytes."""

    def __init__(self, size):
        require_may_allocate()
        if size > int(os.environ.get("FAKE_CUDA_LARGEST", 2**30)):
            raise CUDARuntimeError(2)
        self._bytes = rubbish(size)
        self.address = self._bytes.ctypes.data if size else 0
        adopt(self, self.address, size)


def adopt(owner, address, size):
    """Count memory as the device's for as long as `owner` lives."""
    blocks[address] = size
    weakref.finalize(owner, blocks.pop, address, None)


def room_at(address):
    """How many bytes of one allocation follow an address, or None if it is in none."""
    ends = (start + size - address for start, size in blocks.copy().items() if start <= address < start + size)
    return next(ends, None)


def view(address, shape, dtype, on_host=False):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if size and not on_host and (room_at(address) or 0) < size:
        lose()
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class Queue:
    """A stream's work, which is put off until someone waits for it."""

    def __init__(self):
        self.device = current()
        self.handle = next(handles)
        self.captured = None
        self.spoiled = False
        self._jobs = []
        streams[self.handle] = self

    def add(self, job):
        require_sound()
        if current() != self.device:
            raise CUDARuntimeError(400)
        (self._jobs if self.captured is None else self.captured).append(job)

    def finish(self):
        require_sound()
        if self.captured is not None:
            self.spoiled = True
            raise CUDARuntimeError(900)
        while self._jobs:
            self._jobs.pop(0)()

"""As much of CuPy as inferbus uses."""

import ctypes as _ctypes
import mmap as _mmap
import types as _types
import weakref as _weakref

import fake_device as _device
import numpy as _np

__version__ = "14.2.0"

_CPU, _CUDA = 1, 2
_mappings = {}
_capsule_pointer = _ctypes.PYFUNCTYPE(_ctypes.c_void_p, _ctypes.py_object, _ctypes.c_char_p)(
    ("PyCapsule_GetPointer", _ctypes.pythonapi)
)


class _Runtime:
    CUDARuntimeError = _device.CUDARuntimeError
    memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = 1, 2, 3

    @staticmethod
    def getDeviceCount():
        return _device.count()

    @staticmethod
    def setDevice(device):
        _device.choose(device)

    @staticmethod
    def memcpyAsync(dst, src, size, kind, stream):
        on_device = {1: [dst], 2: [src], 3: [dst, src]}[kind]
        if size and any((_device.room_at(address) or 0) < size for address in on_device):
            raise _device.CUDARuntimeError(1)

        def copy():
            for address in on_device:
                _device.view(address, (size,), _np.uint8)
            _ctypes.memmove(dst, src, size)
            if kind == 1:
                _device.note(f"upload of {size}")

        _device.streams[stream].add(copy)

    @staticmethod
    def ipcOpenMemHandle(handle, flags=1):
        """Here a handle is the path of a file, padded with zeros."""
        try:
            with open(handle.rstrip(b"\0"), "r+b") as file:
                mapping = _np.frombuffer(_mmap.mmap(file.fileno(), 0), _np.uint8)
        except (OSError, ValueError):
            raise _device.CUDARuntimeError(1) from None
        _mappings[mapping.ctypes.data] = mapping
        _device.adopt(mapping, mapping.ctypes.data, len(mapping))
        _device.note("open handle")
        return mapping.ctypes.data

    @staticmethod
    def ipcCloseMemHandle(devPtr):
        del _mappings[devPtr]
        _device.note("close handle")


class _Device:
    def __init__(self, device=None):
        self.id = _device.current() if device is None else device

    @property
    def compute_capability(self):
        return _device.COMPUTE_CAPABILITY

    def __enter__(self):
        self._before = _device.current()
        _device.choose(self.id)
        return self

    def __exit__(self, *_):
        _device.choose(self._before)


class _Memory:
    def __init__(self, size):
        self._block = _device.Block(size)
        self.ptr, self.size = self._block.address, size


class _PinnedMemoryPool:
    def __init__(self):
        self._free = {}

    def malloc(self, size):
        """Gives an object with the buffer protocol. Its memory is spoiled and used again once that is dropped."""
        _device.require_may_allocate()
        size = size and 1 << (max(size, 512) - 1).bit_length()
        free = self._free.setdefault(size, [])
        block = free.pop() if free else _device.rubbish(size)
        pointer = (_ctypes.c_byte * size).from_buffer(block)
        _device.loans[address := block.ctypes.data] = object()
        _weakref.finalize(pointer, lambda: (_device.loans.pop(address, None), block.fill(0xA5), free.append(block)))
        return pointer


class _Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._queue = None

    def record(self, stream=None):
        self._queue = stream._queue

    def synchronize(self):
        self._queue.finish()


class _Graph:
    def __init__(self, jobs):
        self._jobs = jobs

    def launch(self, stream=None):
        _device.note("launch graph")
        for job in self._jobs:
            stream._queue.add(job)


class _Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self._queue = _device.Queue()
        self.ptr = self._queue.handle
        _device.note(f"stream of priority {priority or 0}")

    def synchronize(self):
        self._queue.finish()

    def begin_capture(self, mode=None):
        self._queue.captured, self._queue.spoiled = [], False

    def end_capture(self):
        jobs, self._queue.captured = self._queue.captured, None
        if self._queue.spoiled:
            raise _device.CUDARuntimeError(901)
        return _Graph(jobs)


def _get_current_stream(device_id=-1):
    return _Stream()


cuda = _types.SimpleNamespace(
    runtime=_Runtime,
    Device=_Device,
    Memory=_Memory,
    PinnedMemoryPool=_PinnedMemoryPool,
    Event=_Event,
    Graph=_Graph,
    Stream=_Stream,
    get_current_stream=_get_current_stream,
)


class ndarray:
    def __init__(self, values, device):
        self._values = values
        self.shape, self.dtype, self.device = values.shape, values.dtype, _Device(device)

    def get(self):
        return self._values.copy()

    def __mul__(self, factor):
        return ndarray(self._values * factor, self.device.id)

    def __getitem__(self, key):
        return ndarray(self._values[key], self.device.id)

    def __dlpack_device__(self):
        return _CUDA, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        capsule = self._values.__dlpack__()
        _device_in(capsule)[:] = self.__dlpack_device__()
        return capsule


def asarray(a):
    return ndarray(_np.array(a), _device.current())


def from_dlpack(array):
    capsule = array.__dlpack__(stream=1) if hasattr(array, "__dlpack_device__") else array
    kind, device = place = _device_in(capsule)
    if kind != _CUDA:
        raise TypeError("CPU arrays cannot be directly imported to CuPy.")
    place[:] = _CPU, 0
    on_host = _types.SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (_CPU, 0))
    return ndarray(_np.from_dlpack(on_host).copy(), device)


def _device_in(capsule):
    return (_ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)

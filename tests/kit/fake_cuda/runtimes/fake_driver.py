"""The one call that inferbus makes straight to CUDA's driver."""

import ctypes
import types

import fake_device


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_size_t), ctypes.c_uint64)
def cuMemGetAddressRange_v2(base, size, address):
    base[0], size[0] = address, fake_device.room_at(address)
    return 0


def _install(module):
    driver = types.SimpleNamespace(cuMemGetAddressRange_v2=cuMemGetAddressRange_v2)
    module.ctypes = types.SimpleNamespace(**vars(ctypes) | {"CDLL": {"libcuda.so.1": driver}.__getitem__})

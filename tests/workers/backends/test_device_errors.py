import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from inferbus.system.errors import invalid
from inferbus_workers.backends.base import DeviceLost, OutOfDeviceMemory
from inferbus_workers.backends.failures import device_error

ILLEGAL = "an illegal memory access was encountered"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), OutOfDeviceMemory),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), OutOfDeviceMemory),
        (MemoryError("Out of memory allocating 512 bytes (allocated so far: 0 bytes)."), OutOfDeviceMemory),
        (RuntimeError("cudaErrorMemoryAllocation: out of memory"), OutOfDeviceMemory),
        (RuntimeException("Failed to allocate memory for requested buffer of size 4096"), OutOfDeviceMemory),
        (RuntimeError("The following operation failed.\nRuntimeError: CUDA error: device-side assert"), DeviceLost),
        (RuntimeError(f"cudaErrorIllegalAddress: {ILLEGAL}"), DeviceLost),
        (Fail(f"CUDA failure 700: {ILLEGAL} ; GPU=0"), DeviceLost),
        (RuntimeError("CUDA error: invalid argument"), type(None)),
        (MemoryError("Unable to allocate 8.00 TiB for an array"), type(None)),
        (ValueError(f"unknown label {ILLEGAL!r}"), type(None)),
        (InvalidArgument(f"Invalid input name: {ILLEGAL}"), type(None)),
        (invalid(ILLEGAL), type(None)),
    ],
)
def test_each_runtimes_words_are_recognised_and_a_requests_are_not(error, kind):
    assert type(device_error(error)) is kind


def test_a_lost_device_outranks_a_lack_of_memory_anywhere_among_the_causes():
    error = OutOfDeviceMemory("no room")
    error.__cause__ = ValueError("the model's own")
    error.__cause__.__context__ = RuntimeError(f"first line\nCUDA error: {ILLEGAL}\nadvice")
    found = device_error(error)
    assert (type(found), str(found)) == (DeviceLost, f"CUDA error: {ILLEGAL}")

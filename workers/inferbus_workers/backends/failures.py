"""Recognises a GPU's failure in the exceptions of torch, CuPy, ONNX Runtime and TensorRT."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from inferbus_workers.backends.base import DeviceError, DeviceLost, OutOfDeviceMemory
from inferbus_workers.backends.tracebacks import causes_of

# The runtimes pass on CUDA's own words for an error, or its name in the runtime or the driver API.
_STICKY = re.compile(
    r"illegal memory access|illegal instruction was|device-side assert|misaligned address|unspecified launch failure"
    r"|launch timed out|hardware stack error|invalid program counter|on global/shared address space"
    r"|uncorrectable (ECC|NVLink) error"
    r"|CUDA_ERROR_(ILLEGAL_|MISALIGNED_ADDRESS|LAUNCH_FAILED|LAUNCH_TIMEOUT|ASSERT|ECC_UNCORRECTABLE)"
)
_EXHAUSTED = re.compile(
    r"(?i:cuda)[^\n]*out of memory|Out of memory allocating|OutOfMemory|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED"
    r"|Failed to allocate memory for requested buffer|Available memory of \d+ is smaller than requested"
)
_OF_ONNX_RUNTIME = ("Fail", "RuntimeException", "EPFail")


def device_error(error: BaseException) -> DeviceError | None:
    """Ask only about an instance on a GPU: ONNX Runtime uses the same words when the host's memory runs out."""
    found: list[DeviceError] = []
    for link in causes_of(error, suppressed_too=True):
        if isinstance(link, DeviceError):
            found.append(link)
        # Other types are left out because they often quote a request, whose sender must not end a process by its words.
        elif isinstance(link, RuntimeError | MemoryError) or type(link).__name__ in _OF_ONNX_RUNTIME:
            for words, kind in ((_STICKY, DeviceLost), (_EXHAUSTED, OutOfDeviceMemory)):
                found += [kind(line.strip()) for line in str(link).splitlines() if words.search(line)]
    return max(found, key=lambda failure: isinstance(failure, DeviceLost), default=None)


@contextmanager
def device_errors() -> Iterator[None]:
    """Raise a runtime's exception as `OutOfDeviceMemory` or `DeviceLost` if that is what it means."""
    try:
        yield
    except Exception as error:
        if (failure := device_error(error)) is None or failure is error:
            raise
        raise failure from error

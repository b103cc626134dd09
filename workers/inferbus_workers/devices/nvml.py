"""NVIDIA's GPUs as NVML shows them. It needs no CUDA context, so a worker can ask without taking any GPU memory."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_DRIVER_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg")  # the last is WSL's


class NoGpus(Exception):
    """Its message says why."""


class Memory(NamedTuple):
    total: int
    used: int  # with what the driver sets aside, so the rest is free


class Driver(NamedTuple):
    version: str
    cuda: tuple[int, int]  # the latest that it runs


class Gpu:
    """A whole GPU, or a MIG slice of one. A reading is None where the device or the caller's rights do not give it."""

    def __init__(self, nvml: Any, handle: object) -> None:
        self.uuid: str = nvml.nvmlDeviceGetUUID(handle)
        self.name: str = nvml.nvmlDeviceGetName(handle)
        self._nvml = nvml
        self._handle = handle

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")

    def memory(self) -> Memory | None:
        return self._read(self._nvml.nvmlDeviceGetMemoryInfo, lambda info: Memory(info.total, info.used))

    def compute_capability(self) -> str | None:
        return self._read(self._nvml.nvmlDeviceGetCudaComputeCapability, lambda parts: "{}.{}".format(*parts))

    def bytes_by_process(self) -> dict[int, int]:
        """In a container these may be the host's process ids, which match none of ours."""
        processes = self._read(self._nvml.nvmlDeviceGetComputeRunningProcesses, list) or []
        return {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory is not None}

    def utilization(self) -> float | None:
        return self._read(self._nvml.nvmlDeviceGetUtilizationRates, lambda percent: percent.gpu / 100)

    def power_watts(self) -> float | None:
        return self._read(self._nvml.nvmlDeviceGetPowerUsage, _from_thousandths)

    def power_limit_watts(self) -> float | None:
        return self._read(self._nvml.nvmlDeviceGetEnforcedPowerLimit, _from_thousandths)

    def energy_joules(self) -> float | None:
        """Since the driver was loaded."""
        return self._read(self._nvml.nvmlDeviceGetTotalEnergyConsumption, _from_thousandths)

    def _read(self, query: Callable[[object], Any], convert: Callable[[Any], T]) -> T | None:
        try:
            return convert(query(self._handle))
        except (self._nvml.NVMLError, self._nvml.NVMLLibraryMismatchError):  # the second, from an older driver
            return None


def has_driver() -> bool:
    """Far quicker than importing NVML to find that there is none."""
    return any(Path(file).exists() for file in _DRIVER_FILES)


def driver() -> Driver | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
        return Driver(pynvml.nvmlSystemGetDriverVersion(), (major, rest // 10))
    except pynvml.NVMLError:
        return None


def find_gpus() -> list[Gpu]:
    """In the order of nvidia-smi. Raises `NoGpus`."""
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise NoGpus(f"the NVIDIA driver does not answer: {error}") from None
    gpus: list[Gpu] = []
    for index in range(count):
        try:
            gpus += [Gpu(pynvml, handle) for handle in _slices_or_whole(pynvml, index)]
        except pynvml.NVMLError as error:  # the count includes GPUs that this user may not open, and lost ones
            log.warning("leaving out the GPU that nvidia-smi calls %d: %s", index, error)
    if not gpus:
        raise NoGpus("the NVIDIA driver shows none")
    return gpus


def _slices_or_whole(nvml: Any, index: int) -> Iterator[object]:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    try:
        mode, _pending = nvml.nvmlDeviceGetMigMode(handle)
    except nvml.NVMLError:  # it is older than MIG
        mode = None
    if mode != nvml.NVML_DEVICE_MIG_ENABLE:
        yield handle
        return
    for place in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NOT_FOUND:  # which is only an empty place
                raise


def _from_thousandths(value: int) -> float:
    return value / 1000

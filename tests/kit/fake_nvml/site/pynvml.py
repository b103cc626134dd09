"""NVML, for the machine that the folder FAKE_NVML describes. test_nvml.py holds it to nvidia-ml-py."""

import json
import os
from pathlib import Path

NVML_DEVICE_MIG_DISABLE = 0
NVML_DEVICE_MIG_ENABLE = 1
NVML_ERROR_UNINITIALIZED = 1
NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_NO_PERMISSION = 4
NVML_ERROR_NOT_FOUND = 6
NVML_ERROR_DRIVER_NOT_LOADED = 9
NVML_ERROR_GPU_IS_LOST = 15

_started = False


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


class NVMLLibraryMismatchError(Exception):
    pass


class c_nvmlMemory_t:
    def __init__(self, total, used):
        self.total, self.free, self.used = total, total - used, used


class c_nvmlUtilization_t:
    def __init__(self, gpu):
        self.gpu = gpu


class c_nvmlProcessInfo_v3_t:
    def __init__(self, pid, size):
        self.pid, self.usedGpuMemory = pid, size


def nvmlInit():
    global _started
    if not _folder().joinpath("gpus.json").exists():
        raise NVMLError(NVML_ERROR_DRIVER_NOT_LOADED)
    _started = True


def nvmlSystemGetDriverVersion():
    return "580.65.06"


def nvmlSystemGetCudaDriverVersion():
    return 13000


def nvmlDeviceGetCudaComputeCapability(handle):
    return tuple(_field(handle, "capability"))


def nvmlDeviceGetCount():
    return len(_gpus())


def nvmlDeviceGetHandleByIndex(index):
    if _gpus()[index].get("forbidden"):
        raise NVMLError(NVML_ERROR_NO_PERMISSION)
    return (index,)


def nvmlDeviceGetMigMode(device):
    return [NVML_DEVICE_MIG_ENABLE if _field(device, "slices") else NVML_DEVICE_MIG_DISABLE] * 2


def nvmlDeviceGetMaxMigDeviceCount(device):
    return len(_field(device, "slices"))


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    if _field(device, "slices")[index] is None:
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return (*device, index)


def nvmlDeviceGetUUID(handle):
    return _field(handle, "uuid")


def nvmlDeviceGetName(handle):
    return _field(handle, "name")


def nvmlDeviceGetMemoryInfo(handle):
    return c_nvmlMemory_t(_field(handle, "total"), _field(handle, "foreign") + sum(_taken(handle).values()))


def nvmlDeviceGetComputeRunningProcesses(handle):
    if _gpus()[handle[0]].get("old_driver"):
        raise NVMLLibraryMismatchError
    offset = _field(handle, "pid_offset")  # as between a container and its host
    return [c_nvmlProcessInfo_v3_t(pid + offset, size) for pid, size in _taken(handle).items()]


def nvmlDeviceGetUtilizationRates(handle):
    return c_nvmlUtilization_t(_field(handle, "percent"))


def nvmlDeviceGetPowerUsage(handle):
    return _field(handle, "milliwatts")


def nvmlDeviceGetEnforcedPowerLimit(handle):
    return _field(handle, "limit_milliwatts")


def nvmlDeviceGetTotalEnergyConsumption(handle):
    return _field(handle, "millijoules")


def _folder():
    return Path(os.environ["FAKE_NVML"])


def _gpus():
    if not _started:
        raise NVMLError(NVML_ERROR_UNINITIALIZED)
    return json.loads(_folder().joinpath("gpus.json").read_text())


def _field(handle, name):
    gpu = _gpus()[handle[0]]
    if gpu.get("lost"):
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    if (value := (gpu["slices"][handle[1]] if handle[1:] else gpu).get(name)) is None:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return value


def _taken(handle):
    """A file named UUID.PID.BYTES is an allocation, for as long as that process lives."""
    found = (path.name.split(".")[1:] for path in _folder().glob(f"{_field(handle, 'uuid')}.*"))
    return {int(pid): int(size) for pid, size in found if Path("/proc", pid).exists()}

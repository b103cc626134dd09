"""What a model's config says of its devices, beyond instance_group."""

import contextlib
import math
from dataclasses import dataclass

from inferbus.config.rules import MAX_INSTANCES
from inferbus.errors import LoadError, quoted
from inferbus.protos import Message
from inferbus_workers.safety import read_switch, text_of

LATENCY_TARGET = "inferbus.latency_target_ms"
GPU_MEMORY = "inferbus.gpu_memory_bytes"
CPU_FALLBACK = "inferbus.cpu_fallback"
PROCESS_GROUP = "inferbus.process_group"
MOST_INSTANCES = "inferbus.max_instances"
SHRINK_AFTER = "inferbus.shrink_after_secs"

DEVICE_PARAMETERS = (LATENCY_TARGET, GPU_MEMORY, CPU_FALLBACK, PROCESS_GROUP, MOST_INSTANCES, SHRINK_AFTER)


@dataclass(frozen=True)
class DeviceParameters:
    """0 and empty stand for what is not set."""

    latency_target_s: float
    gpu_memory_bytes: int  # on each GPU
    cpu_fallback: bool
    process_group: str
    max_instances: int
    shrink_after_s: float


def read_device_parameters(config: Message) -> DeviceParameters:
    read = DeviceParameters(
        _positive(config, LATENCY_TARGET, "milliseconds") / 1000,
        int(_positive(config, GPU_MEMORY, "a whole number of bytes", whole=True)),
        read_switch(config, CPU_FALLBACK),
        text_of(config, PROCESS_GROUP, ""),
        int(_positive(config, MOST_INSTANCES, f"a whole number up to {MAX_INSTANCES}", True, MAX_INSTANCES)),
        _positive(config, SHRINK_AFTER, "seconds") or 30,
    )
    if read.max_instances and config.HasField("sequence_batching"):
        raise LoadError(f"{MOST_INSTANCES} cannot be used with sequence_batching, which keeps its instances; remove it")
    if 0 < read.max_instances < sum(group.count for group in config.instance_group if not group.passive):
        raise LoadError(f"{MOST_INSTANCES} is below the count in instance_group, which is the minimum; raise it")
    if read.process_group and config.backend == "python":
        raise LoadError(f"{PROCESS_GROUP} cannot be used by a Python model, which needs its own process; remove it")
    if read.cpu_fallback and config.backend == "tensorrt":
        raise LoadError(f"{CPU_FALLBACK} cannot be used by a TensorRT plan, which runs only on a GPU; remove it")
    return read


def _positive(config: Message, key: str, expected: str, whole: bool = False, most: float = 2**60) -> float:
    if key not in config.parameters:
        return 0
    text = text_of(config, key, "")
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text)) <= most and not (whole and value != math.floor(value)):
            return value
    raise LoadError(f"parameter {key} is {quoted(text)}; expected {expected}, above 0")

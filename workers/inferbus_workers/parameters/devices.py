"""What a model's config says of its devices, beyond instance_group."""

from dataclasses import dataclass

from inferbus.config.parameters import ParameterError, number, parameter_text, read_parameter, read_switch, whole_number
from inferbus.config.rules import MAX_INSTANCES
from inferbus.protocol.protos import Message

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
    positive, instances = number(lambda value: value > 0), whole_number(1, MAX_INSTANCES)
    read = DeviceParameters(
        read_parameter(config, LATENCY_TARGET, 0, positive, "milliseconds, above 0") / 1000,
        read_parameter(config, GPU_MEMORY, 0, whole_number(1, 2**60), "a whole number of bytes, above 0"),
        read_switch(config, CPU_FALLBACK),
        parameter_text(config, PROCESS_GROUP) or "",
        read_parameter(config, MOST_INSTANCES, 0, instances, f"a whole number from 1 to {MAX_INSTANCES}"),
        read_parameter(config, SHRINK_AFTER, 30, positive, "seconds, above 0"),
    )
    if read.max_instances and config.HasField("sequence_batching"):
        raise ParameterError(
            MOST_INSTANCES, "cannot be used with sequence_batching, which keeps its instances; remove it"
        )
    if 0 < read.max_instances < sum(group.count for group in config.instance_group if not group.passive):
        raise ParameterError(MOST_INSTANCES, "is below the count in instance_group, which is the minimum; raise it")
    if read.process_group and config.backend == "python":
        raise ParameterError(PROCESS_GROUP, "cannot be used by a Python model, which needs its own process; remove it")
    if read.cpu_fallback and config.backend == "tensorrt":
        raise ParameterError(CPU_FALLBACK, "cannot be used by a TensorRT plan, which runs only on a GPU; remove it")
    return read

"""Which processes a model version needs, and the device and instances of each."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from inferbus.config.as_json import config_to_json
from inferbus.config.rules import MAX_INSTANCES
from inferbus.protocol.protos import Message
from inferbus.system.errors import LoadError
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.catalog import BACKENDS, GPU_BACKENDS, model_file
from inferbus_workers.backends.threads import FEW_CORES, is_onnx_tuned
from inferbus_workers.devices.groups import KIND
from inferbus_workers.devices.inventory import Devices, GpuDevice
from inferbus_workers.parameters.devices import read_device_parameters
from inferbus_workers.repository.folders import ModelSource


class Instance(NamedTuple):
    name: str
    group: Message
    device: GpuDevice | None  # None is the CPU, or wherever a KIND_MODEL puts itself


@dataclass(frozen=True, eq=False)
class ProcessPlan:
    spec: ModelSpec
    instances: list[Instance]
    visible_gpus: str | None  # for CUDA_VISIBLE_DEVICES; None leaves that as it is
    process_group: str

    @property
    def device(self) -> GpuDevice | None:
        return self.instances[0].device


class Planner:
    def __init__(self, source: ModelSource, config: Message, devices: Devices, cores: int) -> None:
        """`config` has its groups settled."""
        self._devices = devices
        self._threaded = BACKENDS[config.backend].threaded
        self._parameters = read_device_parameters(config)
        self.instances = _named(list(_instances(config, devices)))
        if not self.instances:
            raise LoadError("every instance_group is passive, so nothing would answer")
        if len(self.instances) > MAX_INSTANCES:
            raise LoadError(f"instance_group comes to {len(self.instances)} instances; ask for {MAX_INSTANCES} at most")
        if self._parameters.process_group and not self._threaded:
            raise LoadError(f"the {config.backend} backend needs a process for each instance, so it cannot share one")
        self.most_instances = max(len(self.instances), self._parameters.max_instances)
        # A spare lane is one more thread, for a batch that overlaps the running ones. Not for sequences, which each
        # belong to one thread, nor for a model that scales by how many of its threads are busy.
        steady = not config.HasField("sequence_batching") and self.most_instances == len(self.instances)
        self._spare_lanes = 1 if config.backend in GPU_BACKENDS and steady else 0
        self._spare_cpu_lanes = int(steady and len(self.instances) == 1 and _overlaps_on_cpu(config, cores))
        self._template = ModelSpec(
            name=config.name,
            version=source.version,
            folder=str(source.folder),
            file=str(model_file(config, source.folder / str(source.version))),
            config=config_to_json(config),
            instance_name="",
            instance_kind="",
            lanes=1,
            cores=cores,
            threads=max(1, cores // self.most_instances),
        )

    def processes(self) -> list[ProcessPlan]:
        """Where the runtime frees the GIL, one for each device, with a thread for each instance. Else one each."""
        together: dict[object, list[Instance]] = {}
        for each in self.instances:
            together.setdefault((each.device, each.group.kind) if self._threaded else each.name, []).append(each)
        return [self.process_of(instances) for instances in together.values()]

    def process_of(self, instances: list[Instance]) -> ProcessPlan:
        name, group, device = instances[0]
        # Users' code may count on seeing every GPU, as it does in Triton, even in an instance of KIND_CPU.
        # But CUDA may show a process only the first of several MIG slices.
        sees_all = (group.kind == KIND.KIND_MODEL or not self._threaded) and not (device and device.gpu.is_slice)
        visible = self._devices.gpus if sees_all else [device] if device else []
        spare_lanes = self._spare_lanes if device else self._spare_cpu_lanes
        spec = dataclasses.replace(
            self._template,
            instance_name=name,
            instance_kind=KIND.Kind.Name(group.kind).removeprefix("KIND_"),
            lanes=len(instances) + spare_lanes,
            spare_lanes=spare_lanes,
            gpu=visible.index(device) if device else None,
        )
        uuids = ",".join(each.gpu.uuid for each in visible) if self._devices.restricts_cuda else None
        return ProcessPlan(spec, instances, uuids, self._parameters.process_group)

    def weight_bytes(self) -> int | None:
        """What a process must put on its GPU. None for a Python model, whose files say nothing of that."""
        if self._template.config["backend"] == "python":
            return None
        path = Path(self._template.file)
        files = list(path.rglob("*")) if path.is_dir() else [path]
        if path.is_file() and path.suffix == ".onnx":  # its external data
            files += path.parent.glob("*.onnx?data*")
        return sum(file.stat().st_size for file in files if file.is_file())


def _overlaps_on_cpu(config: Message, cores: int) -> bool:
    """Requests of unlike shapes make small batches, whose threads often wait for each other. Another fills the gaps.

    The threads must then sleep instead of spinning, which costs more the more of them there are.
    """
    if config.backend != "onnxruntime" or not config.HasField("dynamic_batching"):
        return False
    shapes_vary = any(-1 in tensor.dims for tensor in config.input)
    return shapes_vary and not is_onnx_tuned(config.parameters) and 2 <= cores <= FEW_CORES


def _instances(config: Message, devices: Devices) -> Iterator[Instance]:
    """A group's count is for each of its GPUs."""
    for group in config.instance_group:
        places: list[GpuDevice | None] = [devices.gpus[index] for index in group.gpus]
        for index in range(0 if group.passive else group.count):
            yield from (Instance(f"{group.name}_{index}", group, device) for device in places or [None])


def _named(instances: list[Instance]) -> list[Instance]:
    named: dict[str, Instance] = {}
    for each in instances:
        name = f"{each.name}_{len(named)}" if each.name in named else each.name
        named[name] = each._replace(name=name)
    return list(named.values())

"""The devices of one worker: which of the machine's GPUs it takes, and what it can run on them."""

import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import psutil

from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.registry.records import DeviceRecord
from inferbus.system.errors import SetupError, quoted
from inferbus.system.host import usable_memory_bytes
from inferbus_workers.devices import nvml
from inferbus_workers.devices.memory import GpuMemory
from inferbus_workers.devices.nvml import Gpu, Memory, NoGpus
from inferbus_workers.devices.scheduler import DeviceScheduler

log = logging.getLogger(__name__)

ON_CPU_FLAG = "--gpu-models-on-cpu"
VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class DeviceOptions:
    gpus: str = "auto"
    gpu_models_on_cpu: bool = False
    keeps_reload_room: bool = True
    usable_shares: Mapping[int, float] = field(default_factory=dict)  # of each GPU's memory
    shares_fairly: bool = True
    reports_metrics: bool = True
    read_every_s: float = 2


@dataclass(eq=False)
class GpuDevice:
    index: int  # what a config's `gpus` calls it
    gpu: Gpu
    memory: GpuMemory
    scheduler: DeviceScheduler
    last_read: Memory | None

    def read_memory(self) -> Memory | None:
        self.last_read = self.gpu.memory()
        return self.last_read

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.gpu.name})"


MakeRoom = Callable[[GpuDevice, int], Awaitable[bool]]


async def _no_room(device: GpuDevice, size: int) -> bool:
    return False


class Devices:
    def __init__(self, options: DeviceOptions | None = None, cores: int = 1, make_room: MakeRoom = _no_room) -> None:
        self.options = options = options or DeviceOptions()
        # Tried before a model is refused. It says whether it has freed anything, and returns once that is gone.
        self.make_room = make_room
        self.cpu_scheduler = DeviceScheduler(one_at_a_time=False, enabled=options.shares_fairly)
        self.gpus: list[GpuDevice] = []
        self._cores = cores
        self._why_none = ""
        try:
            self.gpus = [self._device(*each) for each in enumerate(choose_gpus(options.gpus, os.environ))]
        except NoGpus as error:
            self._why_none = str(error)
        for device in self.gpus:
            log.info("using %s, %s: %s", device, device.gpu.uuid, device.memory.describe())

    @property
    def restricts_cuda(self) -> bool:
        """Whether instances are told which GPUs they may see. If none was found, a model may yet find one itself."""
        return bool(self.gpus) or self.options.gpus.strip().lower() == "none"

    def why_not(self, config: Message) -> str:
        """Why these devices cannot run a model, whatever memory is free. Empty if they can."""
        if config.backend == "tensorrt" and not self.gpus:
            return f"a TensorRT plan needs a GPU, and this worker has none: {self._why_none}"
        if self.options.gpu_models_on_cpu:
            return ""
        for group in config.instance_group:
            if group.kind == model_config_pb2.ModelInstanceGroup.KIND_GPU and (lack := self.lack_of(group)):
                return f"instance_group asks for KIND_GPU, but {lack}; to run it on the CPU instead, pass {ON_CPU_FLAG}"
        return ""

    def lack_of(self, group: Message) -> str:
        if not self.gpus:
            return f"this worker has no GPU ({self._why_none})"
        if missing := [index for index in group.gpus if not 0 <= index < len(self.gpus)]:
            return f"this worker has no GPU {missing[0]}, only {', '.join(map(str, self.gpus))}"
        return ""

    def records(self) -> list[DeviceRecord]:
        records = [DeviceRecord(kind="cpu", index=0, name=f"{self._cores} cores", memory_total_bytes=self._host_bytes)]
        with contextlib.suppress(OSError):
            host = psutil.virtual_memory()
            records[0].memory_used_bytes = min(host.total - host.available, self._host_bytes)
        for device in self.gpus:
            total, used = device.last_read or (0, 0)
            records.append(
                DeviceRecord(
                    kind="gpu",
                    index=device.index,
                    name=device.gpu.name,
                    uuid=device.gpu.uuid,
                    memory_total_bytes=total,
                    memory_used_bytes=used,
                    bytes_by_model=device.memory.by_model(),
                )
            )
        return records

    @cached_property
    def _host_bytes(self) -> int:
        return usable_memory_bytes()

    def _device(self, index: int, gpu: Gpu) -> GpuDevice:
        options = self.options
        memory = GpuMemory(gpu, options.keeps_reload_room, options.usable_shares.get(index, 1))
        return GpuDevice(
            index, gpu, memory, DeviceScheduler(one_at_a_time=True, enabled=options.shares_fairly), gpu.memory()
        )


def choose_gpus(flag: str, environment: Mapping[str, str]) -> list[Gpu]:
    """Follow --gpus, among those that CUDA_VISIBLE_DEVICES leaves. Raises `NoGpus`, or `SetupError` if it must stop."""
    flag = flag.strip()
    if flag.lower() == "none":
        raise NoGpus("it was started with --gpus=none")
    optional = flag.lower() == "auto"
    if optional and not nvml.has_driver():
        raise NoGpus("this machine has no NVIDIA driver")
    try:
        visible = _visible(nvml.find_gpus(), environment.get(VISIBLE))
    except NoGpus as error:
        if optional:
            log.warning("no GPU is used: %s", error)
            raise
        raise SetupError(f"--gpus is {quoted(flag)}, but there is no GPU: {error}") from None
    if optional or flag.lower() == "all":
        return visible
    chosen = [_named(word, visible) for word in flag.split(",")]
    if None in chosen or len(set(chosen)) < len(chosen):
        known = ", ".join(f"{index} ({gpu.name}, {gpu.uuid})" for index, gpu in enumerate(visible))
        raise SetupError(
            f"--gpus is {quoted(flag)}; expected auto, all, none, or different numbers or UUIDs from: {known}"
        )
    return [gpu for gpu in chosen if gpu]


def _visible(gpus: list[Gpu], listed: str | None) -> list[Gpu]:
    if listed is None:
        return gpus
    visible: list[Gpu] = []
    for word in listed.split(","):
        if (gpu := _named(word, gpus)) is None or gpu in visible:  # CUDA too reads only up to the first bad entry
            break
        visible.append(gpu)
    if not visible:
        raise NoGpus(f"{VISIBLE} is {quoted(listed)}, which names none of this machine's {len(gpus)}")
    return visible


def _named(word: str, gpus: Sequence[Gpu]) -> Gpu | None:
    """By its number, or by the start of its UUID."""
    word = word.strip().lower()
    numbered = [gpu for index, gpu in enumerate(gpus) if word == str(index)]
    matching = numbered or [gpu for gpu in gpus if len(word) > len("GPU-") and gpu.uuid.lower().startswith(word)]
    return matching[0] if len(matching) == 1 else None

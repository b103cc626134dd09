"""Settles a model's instance_group for one worker: each group's kind, count and GPUs, by Triton's rules."""

import copy
import importlib.metadata
import importlib.util
import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.system.errors import LoadError, quoted
from inferbus_workers.devices.inventory import ON_CPU_FLAG, Devices

log = logging.getLogger(__name__)

KIND = model_config_pb2.ModelInstanceGroup

_CPU_ONLY = ("openvino", "tensorflow")


def settle_groups(config: Message, written: Sequence[Message], devices: Devices) -> tuple[Message, set[str]]:
    """`config` has the defaults of a machine without GPUs. Also gives the groups that may do without some of theirs."""
    if problem := devices.why_not(config):
        raise LoadError(problem)
    config, unlisted = copy.deepcopy(config), set()
    for index, group in enumerate(config.instance_group):
        asked = written[index] if index < len(written) else KIND()
        if asked.kind == KIND.KIND_AUTO and not devices.lack_of(asked) and _takes_gpus_unasked(config):
            group.kind, group.count = KIND.KIND_GPU, max(1, asked.count)
            group.gpus.extend(asked.gpus)
        if group.kind != KIND.KIND_GPU:
            continue
        if lack := devices.lack_of(group) or (config.backend in _CPU_ONLY and f"{config.backend} runs only on the CPU"):
            if not devices.options.gpu_models_on_cpu:
                raise LoadError(f"instance_group asks for KIND_GPU, but {lack}; write KIND_CPU, or pass {ON_CPU_FLAG}")
            log.warning("model %s asks for a GPU, and runs on the CPU by %s", quoted(config.name), ON_CPU_FLAG)
            group.kind = KIND.KIND_CPU
            del group.gpus[:]
        elif not group.gpus:
            group.gpus.extend(range(len(devices.gpus)))
            unlisted.add(group.name)
    return config, unlisted


def leave_gpu(config: Message, index: int, unlisted: set[str], cpu_fallback: bool) -> str:
    """Move a model off a GPU, and say how it runs now. Empty, with nothing changed, if it cannot do without."""
    groups = [group for group in config.instance_group if index in group.gpus]
    has_others = all(group.name in unlisted and len(group.gpus) > 1 for group in groups)
    if not (has_others or cpu_fallback):
        return ""
    if not has_others and all(group.kind != KIND.KIND_CPU or group.passive for group in config.instance_group):
        config.instance_group.append(cpu_group_like(groups[0]))
    for group in groups:
        group.gpus[:] = [other for other in group.gpus if other != index]
    for place in reversed(range(len(config.instance_group))):
        if config.instance_group[place].kind == KIND.KIND_GPU and not config.instance_group[place].gpus:
            del config.instance_group[place]
    return "it runs on the other GPUs" if has_others else "it runs on the CPU instead"


def cpu_group_like(group: Message) -> Message:
    stand_in = KIND(name=f"{group.name}_cpu", kind=KIND.KIND_CPU, count=1)
    if group.HasField("rate_limiter"):
        stand_in.rate_limiter.CopyFrom(group.rate_limiter)
    return stand_in


def _takes_gpus_unasked(config: Message) -> bool:
    if config.backend in ("python", "tensorrt") or _has_cuda_build(config.backend):
        return True
    if config.backend in ("onnxruntime", "pytorch"):
        message = "model %s runs on the CPU, since the installed %s has no CUDA; see `inferbus doctor`"
        log.warning(message, quoted(config.name), config.backend)
    return False


@cache
def _has_cuda_build(backend: str) -> bool:
    """Judged by the files, since a worker imports no runtime."""
    if backend == "onnxruntime":
        return any(importlib.metadata.distributions(name="onnxruntime-gpu"))
    torch = importlib.util.find_spec("torch") if backend == "pytorch" else None
    return bool(torch and torch.origin and Path(torch.origin).with_name("lib").joinpath("libtorch_cuda.so").exists())

"""Triton's defaults for a model's configuration, and its rules for a valid one."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from inferbus.datatypes import from_config_type
from inferbus.errors import LoadError, quoted
from inferbus.protos import Message, model_config_pb2

MAX_INSTANCES = 1024

_KIND = model_config_pb2.ModelInstanceGroup
_DEFAULT_CPU_INSTANCES = {"onnxruntime": 2, "tensorflow": 2}
_DEFAULT_IDLE_US = 1_000_000


def is_ensemble(config: Message) -> bool:
    return bool(config.platform == "ensemble" or config.HasField("ensemble_scheduling"))


def datatype_of(tensor: Message) -> str:
    return from_config_type(model_config_pb2.DataType.Name(tensor.data_type))


def client_shape(config: Message, tensor: Message) -> list[int]:
    """A tensor's shape as callers see it: with the batch dimension, and before any reshape."""
    return [-1, *tensor.dims] if config.max_batch_size else list(tensor.dims)


def shapes_agree(left: Sequence[int], right: Sequence[int]) -> bool:
    return len(left) == len(right) and all(a == b or -1 in (a, b) for a, b in zip(left, right, strict=True))


def fill_defaults(config: Message) -> None:
    if config.version_policy.WhichOneof("policy_choice") is None:
        config.version_policy.latest.num_versions = 1
    if config.HasField("dynamic_batching") and config.max_batch_size:
        batching = config.dynamic_batching
        if not batching.preferred_batch_size:
            batching.preferred_batch_size.append(config.max_batch_size)
    if config.HasField("sequence_batching"):
        sequences = config.sequence_batching
        sequences.max_sequence_idle_microseconds = sequences.max_sequence_idle_microseconds or _DEFAULT_IDLE_US
        if sequences.HasField("oldest") and config.max_batch_size and not sequences.oldest.preferred_batch_size:
            sequences.oldest.preferred_batch_size.append(config.max_batch_size)
    if is_ensemble(config):
        return
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == _KIND.KIND_AUTO:
            group.kind = _KIND.KIND_CPU
            del group.gpus[:]
        if group.count < 1:
            group.count = _DEFAULT_CPU_INSTANCES.get(config.backend, 1) if group.kind == _KIND.KIND_CPU else 1
    config.optimization.input_pinned_memory.enable |= not config.optimization.HasField("input_pinned_memory")
    config.optimization.output_pinned_memory.enable |= not config.optimization.HasField("output_pinned_memory")


def check_config(config: Message) -> None:
    """Check a configuration that is complete."""
    if config.max_batch_size < 0:
        raise LoadError(f"max_batch_size is {config.max_batch_size}; expected 0 or more")
    for side, tensors in (("input", config.input), ("output", config.output)):
        for name, count in Counter(tensor.name for tensor in tensors).items():
            if count > 1:
                raise LoadError(f"{side} {quoted(name)} is declared {count} times; expected once")
        for tensor in tensors:
            _check_tensor(f"{side} {quoted(tensor.name)}", tensor, batches=config.max_batch_size > 0)
    if config.max_batch_size:
        for size in config.dynamic_batching.preferred_batch_size:
            if not 0 < size <= config.max_batch_size:
                raise LoadError(f"preferred_batch_size {size} is outside 1 to max_batch_size, {config.max_batch_size}")
    check_instances(config)


def check_instances(config: Message) -> None:
    if is_ensemble(config) and config.instance_group:
        raise LoadError("an ensemble cannot have an instance_group; set it on the models of its steps")
    if (count := sum(group.count for group in config.instance_group)) > MAX_INSTANCES:
        raise LoadError(f"instance_group asks for {count} instances; the limit is {MAX_INSTANCES}")
    for group in config.instance_group:
        if group.kind not in _KIND.Kind.values():
            raise LoadError(f"instance group {quoted(group.name)} has kind {group.kind}; expected one such as KIND_CPU")
        if group.gpus and group.kind != _KIND.KIND_GPU:
            raise LoadError(f"instance group {quoted(group.name)} lists gpus, which only KIND_GPU may")


def _check_tensor(what: str, tensor: Message, batches: bool) -> None:
    if not tensor.name:
        raise LoadError(f"{what} has no name")
    if not tensor.data_type or tensor.data_type not in model_config_pb2.DataType.values():
        raise LoadError(f"{what} has no data_type; expected one such as TYPE_FP32")
    dims = list(tensor.dims)
    if not dims and not (batches and tensor.HasField("reshape")):
        raise LoadError(f"{what} has no dims; for a scalar, write dims: [1] and reshape {{ shape: [] }}")
    reshaped = list(tensor.reshape.shape) if tensor.HasField("reshape") else dims
    for sizes in (dims, reshaped):
        if any(size < 1 and size != -1 for size in sizes):
            raise LoadError(f"{what} has dims {sizes}; expected sizes of 1 or more, or -1 for any size")
    if _runs(dims) != _runs(reshaped):
        raise LoadError(f"{what} has dims {dims}, which do not hold the same elements as its reshape, {reshaped}")


def _runs(sizes: list[int]) -> list[int]:
    """The number of elements before, between and after the variable dimensions."""
    cuts = [-1, *(index for index, size in enumerate(sizes) if size == -1), len(sizes)]
    return [math.prod(sizes[start + 1 : end]) for start, end in itertools.pairwise(cuts)]

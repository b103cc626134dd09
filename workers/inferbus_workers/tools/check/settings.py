"""What can be said of a config by itself, beyond Triton's rules: what we ignore, and what will not batch."""

from collections.abc import Iterator
from functools import cache

from inferbus.config.as_json import config_to_json
from inferbus.config.parameters import ParameterError
from inferbus.config.problems import Problem
from inferbus.config.rules import is_ensemble
from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.system.errors import quoted
from inferbus_workers.devices.inventory import ON_CPU_FLAG, Devices
from inferbus_workers.loading.unsupported import ignored_fields
from inferbus_workers.parameters.padding import PAD, read_padding


def padding_problems(config: Message) -> Iterator[Problem]:
    try:
        read_padding(config_to_json(config))
    except ParameterError as error:
        yield Problem.from_error(error, ("parameters", error.key), "correct the config, or remove the parameter")


def without_effect(config: Message) -> Iterator[Problem]:
    for field in ignored_fields(config):
        yield Problem(f"{field} has no effect in this release", "remove it", tuple(field.split(".")))
    if config.dynamic_batching.priority_queue_policy and not config.dynamic_batching.priority_levels:
        at = ("dynamic_batching", "priority_queue_policy")
        yield Problem("priority_queue_policy has no effect without priority_levels", "add priority_levels", at)
    for index, sample in enumerate(config.model_warmup):
        if not sample.batch_size:
            message = f"model_warmup {quoted(sample.name)} has no batch_size, so it warms nothing"
            yield Problem(message, "add batch_size: 1", ("model_warmup", index))


def missing_gpus(config: Message) -> Iterator[Problem]:
    for index, group in enumerate(config.instance_group):
        if group.kind == model_config_pb2.ModelInstanceGroup.KIND_GPU and (lack := _devices().lack_of(group)):
            message = f"instance_group asks for KIND_GPU, so the model would not load on this machine: {lack}"
            on_cpu = "" if config.backend == "tensorrt" else f", write KIND_CPU, or serve it with {ON_CPU_FLAG}"
            yield Problem(message, f"serve it where that GPU is{on_cpu}", ("instance_group", index))


def batching_obstacles(config: Message) -> Iterator[Problem]:
    size, dynamic = config.max_batch_size, config.HasField("dynamic_batching")
    if is_ensemble(config):
        return
    if size > 1 and not dynamic and not config.HasField("sequence_batching"):
        message = f"max_batch_size is {size}, but without dynamic_batching each request runs alone"
        yield Problem(message, "add dynamic_batching { }", ("max_batch_size",))
    if dynamic and size in (0, 1):
        fix = "raise max_batch_size" + ("" if size else ", and take the batch dimension out of each dims")
        yield Problem(f"dynamic_batching never joins requests, as max_batch_size is {size}", fix, ("dynamic_batching",))
    if size > 1 and config.sequence_batching.oldest.max_candidate_sequences == 1:
        at = ("sequence_batching", "oldest", "max_candidate_sequences")
        yield Problem("with one candidate sequence, each request runs alone", f"raise it to {size} or more", at)
    if dynamic and size > 1:
        yield from _unequal_shapes(config)


@cache
def _devices() -> Devices:
    return Devices()


def _unequal_shapes(config: Message) -> Iterator[Problem]:
    try:
        padding = read_padding(config_to_json(config))
    except ParameterError:  # `padding_problems` reports it
        return
    for index, tensor in enumerate(config.input):
        padded = bool(padding and tensor.name in padding.fills)
        if list(tensor.dims).count(-1) > padded and not tensor.allow_ragged_batch:
            message = f"input {quoted(tensor.name)} has dims {list(tensor.dims)}, so only equal shapes share a batch"
            fix = "set allow_ragged_batch: true if the model takes that, or fix the sizes"
            if not padded and tensor.data_type != model_config_pb2.TYPE_STRING:
                fix = f"name it in the {PAD} parameter, {fix}"
            yield Problem(message, fix, ("input", index, "dims"))

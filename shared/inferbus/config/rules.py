"""Triton's defaults for a model's configuration, and its rules for a valid one."""

from collections.abc import Iterator

from inferbus.config.problems import Problem, raise_any
from inferbus.config.scheduling import dynamic_batching_problems, sequence_batching_problems
from inferbus.config.tensors import ragged_batch_problems, tensor_problems
from inferbus.config.warmup import warmup_problems
from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.system.errors import quoted

MAX_INSTANCES = 1024

_KIND = model_config_pb2.ModelInstanceGroup
_DEFAULT_CPU_INSTANCES = {"onnxruntime": 2, "tensorflow": 2}
_DEFAULT_IDLE_US = 1_000_000


def is_ensemble(config: Message) -> bool:
    return bool(config.platform == "ensemble" or config.HasField("ensemble_scheduling"))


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
    raise_any(config_problems(config))


def check_instances(config: Message) -> None:
    raise_any(_instance_problems(config))


def config_problems(config: Message) -> Iterator[Problem]:
    if config.max_batch_size < 0:
        yield Problem(f"max_batch_size is {config.max_batch_size}", "write 0 or more", ("max_batch_size",))
    yield from tensor_problems(config)
    yield from ragged_batch_problems(config)
    yield from dynamic_batching_problems(config)
    yield from sequence_batching_problems(config)
    yield from warmup_problems(config)
    yield from _cache_problems(config)
    yield from _instance_problems(config)


def _cache_problems(config: Message) -> Iterator[Problem]:
    if not config.response_cache.enable:
        return
    fix, at = "remove response_cache", ("response_cache",)
    if config.model_transaction_policy.decoupled:
        yield Problem("response_cache cannot hold the responses of a decoupled model", fix, at)
    if config.HasField("sequence_batching"):
        yield Problem("response_cache cannot be used with sequence_batching, whose answers depend on state", fix, at)


def _instance_problems(config: Message) -> Iterator[Problem]:
    groups = ("instance_group",)
    if is_ensemble(config) and config.instance_group:
        yield Problem("an ensemble cannot have an instance_group", "set it on the models of its steps", groups)
    if (count := sum(group.count for group in config.instance_group)) > MAX_INSTANCES:
        yield Problem(f"instance_group asks for {count} instances", f"ask for {MAX_INSTANCES} at most", groups)
    for index, group in enumerate(config.instance_group):
        what, at = f"instance group {quoted(group.name)}", (*groups, index)
        if group.kind not in _KIND.Kind.values():
            yield Problem(f"{what} has kind {group.kind}", "write one such as KIND_CPU", (*at, "kind"))
        if group.gpus and group.kind != _KIND.KIND_GPU:
            yield Problem(f"{what} lists gpus, which only KIND_GPU may", "remove gpus", (*at, "gpus"))
    yield from _resource_problems(config)


def _resource_problems(config: Message) -> Iterator[Problem]:
    is_global: dict[str, bool] = {}
    for index, group in enumerate(config.instance_group):
        named = set()
        for place, resource in enumerate(group.rate_limiter.resources):
            what = f"rate_limiter resource {quoted(resource.name)}"
            at = ("instance_group", index, "rate_limiter", "resources", place)
            if not resource.name:
                yield Problem("a rate_limiter resource has no name", 'add name: "..."', at)
            elif resource.name in named:
                yield Problem(f"{what} is listed twice in one group", "list it once, with the whole count", at)
            elif is_global.setdefault(resource.name, getattr(resource, "global")) != getattr(resource, "global"):
                yield Problem(f"{what} is global in one group only", "give it the same `global` everywhere", at)
            named.add(resource.name)

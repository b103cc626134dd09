"""The parts of Triton's model configuration that this release does not act on. None is passed over in silence."""

from collections.abc import Iterator

from inferbus.errors import LoadError
from inferbus.protos import Message, model_config_pb2

# Serving a model without these would give wrong answers, or skip a check that its owner relies on.
_REFUSED = ("sequence_batching", "batch_input", "batch_output", "model_repository_agents")
_IGNORED = (
    "model_warmup",
    "response_cache",
    "model_operations",
    "metric_tags",
    "cc_model_filenames",
    "dynamic_batching.preserve_ordering",
    "dynamic_batching.priority_levels",
    "dynamic_batching.default_queue_policy",
    "dynamic_batching.priority_queue_policy",
    "optimization.execution_accelerators",
    "optimization.priority",
    "optimization.cuda",
)


def refuse_unsupported(config: Message) -> None:
    for path in _REFUSED:
        if _is_set(config, path):
            raise LoadError(f"{path} is not supported in this release")
    if any(group.kind == model_config_pb2.ModelInstanceGroup.KIND_GPU for group in config.instance_group):
        raise LoadError("instance_group asks for KIND_GPU, but this release runs models on the CPU; use KIND_CPU")
    if config.backend == "python" and "EXECUTION_ENV_PATH" in config.parameters:
        raise LoadError(
            "EXECUTION_ENV_PATH is not supported in this release; install the model's packages beside inferbus"
        )


def ignored_fields(config: Message) -> Iterator[str]:
    yield from (path for path in _IGNORED if _is_set(config, path))
    if any(group.HasField("rate_limiter") for group in config.instance_group):
        yield "instance_group.rate_limiter"


def _is_set(message: Message, path: str) -> bool:
    name, _, rest = path.partition(".")
    if rest:
        return _is_set(getattr(message, name), rest)
    return any(field.name == name for field, _ in message.ListFields())

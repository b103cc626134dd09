"""The parts of Triton's model configuration that this release does not act on. None is passed over in silence."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

from inferbus.config.parameters import OWN_PREFIX, ParameterError
from inferbus.config.problems import Problem, raise_any
from inferbus.config.rules import is_ensemble
from inferbus.protocol.protos import Message
from inferbus.registry.drift import SWITCH as DRIFT
from inferbus.system.errors import quoted
from inferbus_workers.backends.catalog import GPU_BACKENDS
from inferbus_workers.parameters import placement
from inferbus_workers.parameters.devices import DEVICE_PARAMETERS, read_device_parameters
from inferbus_workers.parameters.drift import DRIFT_PARAMETERS, read_drift_policy
from inferbus_workers.parameters.padding import PAD
from inferbus_workers.parameters.safety import AT_MOST_ONCE, HANG_TIMEOUT, hang_timeout_s, runs_at_most_once
from inferbus_workers.repository.ensemble_graph import RUN_IF
from inferbus_workers.repository.folders import IN_PLACE
from inferbus_workers.scheduling.background import BATCH_MS, MIN_SHARE, read_background_policy
from inferbus_workers.sources.snapshots import runs_in_place

_IGNORED = (
    "model_operations",
    "model_metrics",
    "ensemble_scheduling.max_inflight_requests",
    "optimization.execution_accelerators.cpu_execution_accelerator",
    "optimization.gather_kernel_buffer_threshold",
)
_READ_ONLY_BY = {
    "cc_model_filenames": GPU_BACKENDS,
    "optimization.cuda": GPU_BACKENDS,
    "optimization.eager_batching": GPU_BACKENDS,
    "optimization.execution_accelerators.gpu_execution_accelerator": ("onnxruntime",),
}
_IGNORED_IN_GROUPS = ("secondary_devices", "host_policy")
_OWN_PARAMETERS = (
    placement.LABELS,
    *placement.OF_INSTANCES,
    IN_PLACE,
    PAD,
    f"{RUN_IF}STEP",
    BATCH_MS,
    MIN_SHARE,
    AT_MOST_ONCE,
    HANG_TIMEOUT,
    *DEVICE_PARAMETERS,
    *DRIFT_PARAMETERS,
)
_READERS: tuple[Callable[[Message], object], ...] = (
    runs_at_most_once,
    placement.read_placement,
    runs_in_place,
    read_background_policy,
    read_device_parameters,
    read_drift_policy,
    partial(hang_timeout_s, default_s=0),
)


def refuse_unsupported(config: Message) -> None:
    raise_any(unsupported(config))


def unsupported(config: Message) -> Iterator[Problem]:
    """Serving a model without these would give wrong answers, or skip a check that its owner relies on."""
    if agents := [agent.name for agent in config.model_repository_agents.agents]:
        fix = "do their work beforehand, and remove them"
        yield Problem(f"model_repository_agents {agents} cannot be run", fix, ("model_repository_agents",))
    if config.runtime:
        yield Problem(f"runtime {quoted(config.runtime)} cannot be used", "remove it, and name a backend", ("runtime",))
    for side in ("input", "output"):
        for index, tensor in enumerate(getattr(config, side)):
            what, at = f"tensor {quoted(tensor.name)}", (side, index)
            if tensor.is_non_linear_format_io:
                yield Problem(f"{what} is_non_linear_format_io", "build the plan with LINEAR tensors", at)
            if tensor.is_shape_tensor and config.backend not in ("tensorrt", ""):
                yield Problem(f"{what} is_shape_tensor, which only TensorRT plans have", "remove that", at)
    for key in sorted(config.parameters):
        at_key = ("parameters", key)
        if key.startswith(OWN_PREFIX) and key not in _OWN_PARAMETERS and not key.startswith((PAD, RUN_IF)):
            yield Problem(f"parameter {quoted(key)} is not known", f"ours are {', '.join(_OWN_PARAMETERS)}", at_key)
        elif key in DRIFT_PARAMETERS and DRIFT not in config.parameters:
            yield Problem(f"parameter {key} has no effect alone", f'set {DRIFT} to "true" too', at_key)
    yield from _refused_values(config)


def ignored_fields(config: Message) -> Iterator[str]:
    yield from (path for path in _IGNORED if _is_set(config, path))
    yield from (path for path, by in _READ_ONLY_BY.items() if config.backend not in by and _is_set(config, path))
    if any(spec.HasField("graph_lower_bound") for spec in config.optimization.cuda.graph_spec):
        yield "optimization.cuda.graph_spec.graph_lower_bound"
    for name in (*_IGNORED_IN_GROUPS, *(() if config.backend == "tensorrt" else ("profile",))):
        if any(_is_set(group, name) for group in config.instance_group):
            yield f"instance_group.{name}"
    if is_ensemble(config) and config.optimization.priority:
        yield "optimization.priority"
    misplaced = (
        (*placement.OF_INSTANCES, IN_PLACE, BATCH_MS, MIN_SHARE, PAD, HANG_TIMEOUT, *DEVICE_PARAMETERS)
        if is_ensemble(config)
        else RUN_IF
    )
    yield from (f"parameters.{key}" for key in sorted(config.parameters) if key.startswith(misplaced))


def _refused_values(config: Message) -> Iterator[Problem]:
    """A reader stops at its first refusal, so it is asked again without that parameter."""
    rest = copy.deepcopy(config)
    for read in _READERS:
        while True:
            try:
                read(rest)
                break
            except ParameterError as error:
                yield Problem.from_error(error, ("parameters", error.key), "remove it")
                del rest.parameters[error.key]


def _is_set(message: Message, path: str) -> bool:
    name, _, rest = path.partition(".")
    if rest:
        return _is_set(getattr(message, name), rest)
    return any(field.name == name for field, _ in message.ListFields())

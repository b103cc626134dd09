"""Holds a config's tensors against those of a loaded model file. This runs in the child process."""

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from inferbus.config.problems import FieldPath, Problem, choose_among
from inferbus.protocol.datatypes import from_config_type, to_config_type
from inferbus.system.errors import LoadError, quoted
from inferbus_workers.backends import completion
from inferbus_workers.backends.base import Backend, Config, ModelSpec, model_dims
from inferbus_workers.backends.catalog import BACKENDS
from inferbus_workers.backends.completion import Declared
from inferbus_workers.repository.folders import CONFIG_FILE

Tensors = dict[str, dict[str, Declared]]  # by side, then by name

_SIDES = ("input", "output")


def mismatches(backend: Backend, config: Config, spec: ModelSpec) -> Iterator[Problem]:
    """A backend stops at the first tensor that it refuses, so each is then put to it alone."""
    refusal = _refusal(backend.start, config, spec)
    if refusal:
        judge = getattr(backend, "check_tensors", backend.start)
        is_built_in = BACKENDS[config["backend"]].factory  # a plug-in may count on being started once
        judges_alone = is_built_in and not _refusal(judge, config | {"input": [], "output": []}, spec)
        found = list(_one_by_one(judge, config, _declared(backend, config), spec)) if judges_alone else []
        at = place_in_config(refusal, config) or ("input",)
        yield from found or [Problem.from_error(refusal, at, "make the config's tensors match the model's")]
    elif declared := _unchecked(backend):
        inputs, outputs = (list(declared[side].values()) for side in _SIDES)
        judge = partial(completion.check, inputs=inputs, outputs=outputs, file=spec.file)
        yield from _one_by_one(judge, config, declared, spec)


def place_in_config(refusal: str, config: Config) -> FieldPath:
    """The parameter or tensor that a backend's error is about, if it names one."""
    cause = refusal.partition("; ")[0]
    for key in config["parameters"]:
        if re.search(rf"(^|parameter |: ){re.escape(key)} (is|in) ", cause):
            return ("parameters", key)
    named = [
        (cause.index(quoted(tensor["name"])), (side, index, "name"))
        for side in _SIDES
        for index, tensor in enumerate(config[side])
        if quoted(tensor["name"]) in cause
    ]
    return min(named)[1] if named and CONFIG_FILE in refusal else ()


def shortened(error: LoadError, spec: ModelSpec) -> str:
    """With the model's file named from the model's folder."""
    return re.sub(f"^{re.escape(spec.file)}", lambda _: f"{spec.version}/{Path(spec.file).name}", str(error))


def _one_by_one(
    judge: Callable[[Config], None], config: Config, declared: Tensors, spec: ModelSpec
) -> Iterator[Problem]:
    for side in _SIDES:
        for index, tensor in enumerate(config[side]):
            if refusal := _refusal(judge, config | {"input": [], "output": [], side: [tensor]}, spec):
                found = declared.get(side, {}).get(tensor["name"])
                if found is None:
                    field, fix = "name", choose_among(tensor["name"], declared.get(side, ()))
                else:
                    field = "dims" if tensor["data_type"] == to_config_type(found.datatype) else "data_type"
                    fix = _edit(tensor, found, config["max_batch_size"] > 0)
                yield Problem(refusal, fix, (side, index, field))


def _edit(tensor: Config, found: Declared, batches: bool) -> str:
    data_type = f"data_type: {to_config_type(found.datatype)}"
    if not found.shape:
        return f"write {data_type}"
    if tensor.get("allow_ragged_batch") and found.shape != [-1]:
        return "remove allow_ragged_batch, since a ragged batch has one dimension"
    if batches and found.shape[0] != -1:
        return f"write max_batch_size: 0, and {data_type} dims: {found.shape}; or export with a dynamic batch axis"
    dims = found.shape[batches:]
    if "reshape" in tensor or not dims:
        return f"write {data_type} dims: {dims or [1]} reshape {{ shape: {dims} }}"
    return f"write {data_type} dims: {dims}"


def _refusal(judge: Callable[[Config], None], config: Config, spec: ModelSpec) -> str:
    try:
        judge(copy.deepcopy(config))
    except LoadError as error:
        return shortened(error, spec)
    return ""


def _declared(backend: Backend, config: Config) -> Tensors:
    """What the file says of its tensors, which a backend tells by completing a config that has none."""
    blank = copy.deepcopy(config) | {"input": [], "output": [], "max_batch_size": 0, "batch_input": []}
    blank.pop("sequence_batching", None)
    try:
        filled = backend.complete_config(blank)
    except LoadError:  # the format does not record them
        return {}
    batch = [-1] if filled["max_batch_size"] else []
    return {
        side: {
            t["name"]: Declared(t["name"], from_config_type(t["data_type"]), batch + model_dims(t) or None)
            for t in filled[side]
        }
        for side in _SIDES
    }


def _unchecked(backend: Backend) -> Tensors:
    """The tensors that a backend knows of, but did not hold the config to as it started."""
    try:
        sides = getattr(backend, "unchecked_tensors", lambda: None)() or ()
    except LoadError:  # some are not tensors
        return {}
    return {
        side: {tensor.name: tensor._replace(shape=tensor.shape or None) for tensor in tensors}
        for side, tensors in zip(_SIDES, sides, strict=False)
    }

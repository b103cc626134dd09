"""Completes a config from the tensors that a model's file declares, and checks the two against each other."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from inferbus.protocol.datatypes import to_config_type
from inferbus.system.errors import LoadError, quoted
from inferbus_workers.backends.base import DEFAULT_MAX_BATCH_VARIABLE, Config, added_inputs, added_outputs, model_dims


class Declared(NamedTuple):
    name: str
    datatype: str
    shape: list[int] | None  # None where the file does not say
    optional: bool = False


def complete(config: Config, inputs: Sequence[Declared], outputs: Sequence[Declared]) -> Config:
    inputs = [tensor for tensor in inputs if tensor.name not in added_inputs(config)]
    kept_back = set(added_outputs(config)) - {tensor["name"] for tensor in config["output"]}
    outputs = [tensor for tensor in outputs if tensor.name not in kept_back]
    if not (config["input"] and config["output"]):  # as in Triton, a config with both is taken at its word
        _complete_batching(config, [*inputs, *outputs])
    for side, declared in (("input", inputs), ("output", outputs)):
        written = {tensor["name"] for tensor in config[side]}
        if side == "input" or not written:  # a model needs all its inputs, but may keep outputs to itself
            config[side] += [{"name": t.name} for t in declared if t.name not in written and not t.optional]
        for tensor in config[side]:
            if found := next((each for each in declared if each.name == tensor["name"]), None):
                _fill(tensor, found, config["max_batch_size"] > 0)
    return config


def require_ranks(config: Config, inputs: Sequence[Declared], outputs: Sequence[Declared], file: str) -> None:
    """For runtimes that tell an unknown rank from a scalar, which is what `complete` would take it for."""
    for side, declared, added in (("input", inputs, added_inputs(config)), ("output", outputs, added_outputs(config))):
        written = {tensor["name"]: tensor["dims"] for tensor in config[side]}
        for tensor in declared:
            served = tensor.name in written or (tensor.name not in added and (side == "input" or not written))
            if served and tensor.shape is None and not written.get(tensor.name):
                raise LoadError(f"{file}: {side} {quoted(tensor.name)} has no known rank; give it dims in config.pbtxt")


def check(config: Config, inputs: Sequence[Declared], outputs: Sequence[Declared], file: str) -> None:
    batch = [-1] if config["max_batch_size"] else []
    scattered = {name for entry in config["batch_output"] for name in entry["target_name"]}
    for side, declared, added in (("input", inputs, added_inputs(config)), ("output", outputs, added_outputs(config))):
        by_name = {tensor.name: tensor for tensor in declared}
        if missing := [name for name in added if name not in by_name]:
            raise LoadError(f"{file}: config.pbtxt adds the {side}s {missing}, but the model has only {list(by_name)}")
        for tensor in config[side]:
            what = f"{file}: {side} {quoted(tensor['name'])}"
            if (found := by_name.get(tensor["name"])) is None:
                raise LoadError(f"{what} is in config.pbtxt, but the model has only {list(by_name)}")
            if tensor["data_type"] != to_config_type(found.datatype):
                raise LoadError(
                    f"{what} is {to_config_type(found.datatype)}, but config.pbtxt says {tensor['data_type']}"
                )
            shape = [-1] if tensor.get("allow_ragged_batch") else batch + model_dims(tensor)
            if found.shape is None or tensor["name"] in scattered:
                continue
            # `Joiner` turns one value into a scalar, and back. But one scalar output cannot answer a batch.
            if not found.shape and set(model_dims(tensor)) <= {1} and (side == "input" or not batch):
                continue
            if not _can_take(found.shape, shape, config["max_batch_size"]):
                hint = " (max_batch_size adds the first dimension)" if batch else ""
                raise LoadError(f"{what} has shape {found.shape}, but config.pbtxt makes it {shape}{hint}")


def scalars(inputs: Sequence[Declared]) -> list[str]:
    return [tensor.name for tensor in inputs if tensor.shape == []]


def _complete_batching(config: Config, declared: Sequence[Declared]) -> None:
    default_max_batch_size = int(os.environ.get(DEFAULT_MAX_BATCH_VARIABLE, 4))  # as in Triton
    can_batch = all(tensor.shape and tensor.shape[0] == -1 for tensor in declared if not tensor.optional)
    if can_batch and not config["max_batch_size"] and _leaves_batching_open(config, declared):
        config["max_batch_size"] = default_max_batch_size
    if config["max_batch_size"] > 1 and "sequence_batching" not in config:
        config.setdefault("dynamic_batching", {})


def _leaves_batching_open(config: Config, declared: Sequence[Declared]) -> bool:
    """Whether no written dims include the batch dimension, which is how a config turns batching off."""
    ranks = {tensor.name: len(tensor.shape or ()) for tensor in declared}
    written = [tensor for tensor in (*config["input"], *config["output"]) if tensor["dims"]]
    return all(len(model_dims(tensor)) + 1 == ranks.get(tensor["name"]) for tensor in written)


def _fill(tensor: Config, declared: Declared, batches: bool) -> None:
    if tensor.get("data_type", "TYPE_INVALID") == "TYPE_INVALID":
        tensor["data_type"] = to_config_type(declared.datatype)
    if not tensor.get("dims"):
        tensor["dims"] = (declared.shape or [])[batches:]
        if not tensor["dims"]:
            tensor["dims"], tensor["reshape"] = [1], {"shape": []}


def _can_take(declared: list[int], configured: list[int], max_batch_size: int) -> bool:
    if len(declared) != len(configured):
        return False
    if max_batch_size and declared[0] != -1 and not declared[0] == max_batch_size == 1:
        return False
    return all(-1 in (ours, theirs) or ours == theirs for ours, theirs in zip(configured, declared, strict=True))

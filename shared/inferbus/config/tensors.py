"""The tensors of a configuration: their types and shapes, and the rules for declaring them."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from inferbus.config.problems import FieldPath, Problem, choose_among
from inferbus.protocol.datatypes import from_config_type
from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.system.errors import quoted

_BATCH_INPUT_TYPES = (model_config_pb2.TYPE_INT32, model_config_pb2.TYPE_FP32)


def type_name(tensor: Message) -> str:
    known = tensor.data_type in model_config_pb2.DataType.values()
    return str(model_config_pb2.DataType.Name(tensor.data_type) if known else tensor.data_type)


def datatype_of(tensor: Message) -> str:
    return from_config_type(type_name(tensor))


def has_type(tensor: Message) -> bool:
    return bool(tensor.data_type and tensor.data_type in model_config_pb2.DataType.values())


def client_shape(config: Message, tensor: Message) -> list[int]:
    """A tensor's shape as callers see it: with the batch dimension, and before any reshape."""
    return [-1, *tensor.dims] if config.max_batch_size else list(tensor.dims)


def shapes_agree(left: Sequence[int], right: Sequence[int]) -> bool:
    return len(left) == len(right) and all(a == b or -1 in (a, b) for a, b in zip(left, right, strict=True))


def tensor_problems(config: Message) -> Iterator[Problem]:
    for side in ("input", "output"):
        tensors = getattr(config, side)
        counts, seen = Counter(tensor.name for tensor in tensors), Counter[str]()
        for index, tensor in enumerate(tensors):
            what, at = f"{side} {quoted(tensor.name)}", (side, index)
            seen[tensor.name] += 1
            if not tensor.name:
                yield Problem(f"an {side} has no name", 'add name: "..."', at)
            elif seen[tensor.name] == 2:
                yield Problem(f"{what} is declared {counts[tensor.name]} times", "keep one, or rename the others", at)
            if not has_type(tensor):
                yield Problem(f"{what} has no data_type", "add one, such as TYPE_FP32", at, completable=True)
            yield from _shape_problems(what, tensor, at, batches=config.max_batch_size > 0)


def size_problems(what: str, sizes: Sequence[int], at: FieldPath, fixed: bool = False) -> Iterator[Problem]:
    if any(size < 1 and (fixed or size != -1) for size in sizes):
        fix = "write fixed sizes of 1 or more" if fixed else "write sizes of 1 or more, or -1 for any size"
        yield Problem(f"{what} has dims {quoted(list(sizes))}", fix, at)


def ragged_batch_problems(config: Message) -> Iterator[Problem]:
    inputs, outputs = ([tensor.name for tensor in side] for side in (config.input, config.output))
    for field in ("batch_input", "batch_output"):
        targets = set(inputs if field == "batch_input" else ())
        for index, entry in enumerate(getattr(config, field)):
            at = (field, index)
            if entry.kind not in entry.Kind.values():
                yield Problem(f"{field} has kind {entry.kind}", f"write one of {entry.Kind.keys()}", (*at, "kind"))
            if len(entry.source_input) != 1:
                message = f"{field} has {len(entry.source_input)} source_input names"
                yield Problem(message, "name exactly one input", (*at, "source_input"))
            elif (source := entry.source_input[0]) not in inputs:
                message = f"{field} has source_input {quoted(source)}, which is not an input"
                yield Problem(message, choose_among(source, inputs), (*at, "source_input"), completable=True)
            if field == "batch_input" and entry.data_type not in _BATCH_INPUT_TYPES:
                message = f"batch_input has data_type {type_name(entry)}"
                yield Problem(message, "write TYPE_INT32 or TYPE_FP32", (*at, "data_type"))
            if not entry.target_name:
                yield Problem(f"{field} has no target_name", "name the model's tensor", at)
            for place, target in enumerate(entry.target_name):
                what, target_at = f"{field} has target_name {quoted(target)}", (*at, "target_name", place)
                if target in targets:
                    yield Problem(f"{what}, which is already in use", "give each tensor one source", target_at)
                elif field == "batch_output" and target not in outputs:
                    fix = choose_among(target, outputs)
                    yield Problem(f"{what}, which is not an output", fix, target_at, completable=True)
                targets.add(target)


def _shape_problems(what: str, tensor: Message, at: FieldPath, batches: bool) -> Iterator[Problem]:
    dims = list(tensor.dims)
    if not dims and not (batches and tensor.HasField("reshape")):
        fix = "add them; for a scalar, write dims: [1] and reshape { shape: [] }"
        yield Problem(f"{what} has no dims", fix, at, completable=True)
        return
    wrong_sizes = list(size_problems(what, dims, (*at, "dims")))
    reshaped = list(tensor.reshape.shape)
    wrong_sizes += size_problems(f"the reshape of {what}", reshaped, (*at, "reshape"))
    yield from wrong_sizes
    if tensor.HasField("reshape") and not wrong_sizes and _runs(dims) != _runs(reshaped):
        message = f"{what} has dims {dims}, which do not hold the same elements as its reshape, {reshaped}"
        yield Problem(message, "change one so that their sizes multiply to the same", (*at, "reshape"))


def _runs(sizes: list[int]) -> list[int]:
    """The number of elements before, between and after the variable dimensions."""
    cuts = [-1, *(index for index, size in enumerate(sizes) if size == -1), len(sizes)]
    return [math.prod(sizes[start + 1 : end]) for start, end in itertools.pairwise(cuts)]

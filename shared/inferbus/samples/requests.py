"""Turns samples into requests that fit a model's config, one row each."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from inferbus.protocol.arrays import DTYPES, Array, exact_numbers
from inferbus.protocol.datatypes import from_config_type
from inferbus.samples.files import FORMATS, read_records, spread
from inferbus.system.errors import SetupError, quoted

MAX_SAMPLE_BYTES = 2**32
MADE_UP_SAMPLES = 8
MADE_UP_SIZE = 32  # of a variable dimension; convolutional models need that much

Config = dict[str, Any]  # in Triton's JSON form


class Sample(NamedTuple):
    """One request."""

    origin: str
    inputs: dict[str, Array]


def read_samples(paths: Sequence[Path], config: Config, most: int) -> list[Sample]:
    datatypes = {tensor["name"]: from_config_type(tensor["data_type"]) for tensor in config["input"]}
    samples: list[Sample] = []
    size = 0
    records = read_records(paths, datatypes, most)
    for sample in spread([each for record in records for each in fit_request(*record, config, most)], most):
        if (size := size + sum(array.nbytes for array in sample.inputs.values())) > MAX_SAMPLE_BYTES:
            raise SetupError(f"the samples have more than {MAX_SAMPLE_BYTES} bytes; lower --max-samples")
        inputs = {name: _typed(array, datatypes[name], name, sample.origin) for name, array in sample.inputs.items()}
        samples.append(Sample(sample.origin, inputs))
    if not samples:
        raise SetupError(f"there are no samples in {', '.join(map(str, paths))}; expected {FORMATS}")
    return samples


def made_up_samples(config: Config, shapes: dict[str, list[int]]) -> list[Sample]:
    """`shapes` may give an input's, with its batch dimension."""
    generator, batches = np.random.default_rng(0), config["max_batch_size"] > 0

    def made_up(tensor: Config) -> Array:
        is_chosen = tensor["name"] in shapes and "reshape" not in tensor
        dims = shapes[tensor["name"]][batches:] if is_chosen else tensor["dims"]
        shape = [1] * batches + [MADE_UP_SIZE if size < 0 else size for size in dims]
        if (dtype := DTYPES[from_config_type(tensor["data_type"])]).kind == "O":
            return np.full(shape, b"sample", object)
        # Small whole numbers, because they are often indexes into a table.
        return np.asarray(generator.integers(0, 2, shape) if dtype.kind in "biu" else generator.random(shape), dtype)

    inputs = [tensor for tensor in config["input"] if not tensor["optional"]]
    return [Sample("a random sample", {t["name"]: made_up(t) for t in inputs}) for _ in range(MADE_UP_SAMPLES)]


def reshaped(sample: Sample, config: Config) -> Sample:
    """As the model's file takes it."""
    inputs, rows = dict(sample.inputs), [1] * (config["max_batch_size"] > 0)
    for tensor in config["input"]:
        if "reshape" in tensor and (array := inputs.get(tensor["name"])) is not None:
            variable = (size for size, dim in zip(array.shape[len(rows) :], tensor["dims"], strict=True) if dim < 0)
            shape = [next(variable) if dim < 0 else dim for dim in tensor["reshape"]["shape"]]
            inputs[tensor["name"]] = array.reshape(rows + shape)
    return Sample(sample.origin, inputs)


def fit_request(origin: str, given: dict[str, Array], config: Config, most: int) -> list[Sample]:
    """Gives arrays the model's names and shapes, and leaves their types as they are."""
    arrays = {name.lower(): array for name, array in given.items()} | given
    if len(config["input"]) == len(given) == 1 and "arr_0" in arrays:  # np.savez(file, x)
        arrays = {config["input"][0]["name"]: arrays["arr_0"]}
    stacks = {}
    for tensor in config["input"]:
        if (array := arrays.get(name := tensor["name"], arrays.get(name.lower()))) is not None:
            stacks[name] = _stack(array, tensor, config["max_batch_size"] > 0, origin)
        elif not tensor["optional"]:
            raise SetupError(f"{origin} lacks the input {quoted(name)}; it has {quoted(list(given))}")
    if len(counts := {len(stack) for stack in stacks.values()}) != 1:
        lengths = {name: len(stack) for name, stack in stacks.items()}
        raise SetupError(f"{origin} has different numbers of samples for its inputs: {lengths}")
    count = counts.pop()
    return [
        Sample(origin + f", row {row}" * (count > 1), {name: stack[row, ...] for name, stack in stacks.items()})
        for row in spread(range(count), most)
    ]


def _stack(array: Array, tensor: Config, batches: bool, origin: str) -> Array:
    """Give the array with one more dimension than a request has, along which the requests lie."""
    dims = tensor["dims"]
    # A file that was exported for single images has a first dimension of 1, which serves as the batch's.
    one_row = batches or (len(dims) > 1 and dims[0] == 1)
    row = dims[1:] if one_row and not batches else dims
    leading = array.ndim - len(row)
    if 0 <= leading <= 1 + one_row and _matches(array.shape[leading:], row):
        count, shape = math.prod(array.shape[:leading]), list(array.shape[leading:])
    elif array.ndim <= 1 and -1 not in row and array.size and array.size % math.prod(row) == 0:
        count, shape = array.size // math.prod(row), row
    else:
        wanted = ["N", *row] if one_row else dims
        raise SetupError(
            f"{origin}: input {quoted(tensor['name'])} has shape {list(array.shape)}; "
            f"the model takes [{', '.join(map(str, wanted))}]"
        )
    return array.reshape(count, *[1] * one_row, *shape)


def _matches(shape: Iterable[int], dims: Iterable[int]) -> bool:
    return all(wanted in (-1, size) for size, wanted in zip(shape, dims, strict=True))


def _typed(array: Array, datatype: str, name: str, origin: str) -> Array:
    if datatype == "BYTES":
        texts: list[Any] = array.ravel().tolist()
        if all(isinstance(text, str | bytes) for text in texts):
            encoded = [text.encode(errors="replace") if isinstance(text, str) else text for text in texts]
            return np.array(encoded, object).reshape(array.shape)
    else:
        with contextlib.suppress(ValueError):
            if not np.isnan(typed := np.array(exact_numbers(array, datatype), order="C")).any():
                return typed
    raise SetupError(f"{origin}: input {quoted(name)} holds values that are not {datatype}")

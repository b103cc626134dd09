"""The requests that one model is sent."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from inferbus.protocol.arrays import Array, from_array
from inferbus.protocol.tensors import Tensor
from inferbus.samples.requests import MADE_UP_SIZE, Config, Sample, made_up_samples, read_samples
from inferbus.system.errors import Code, InferError, SetupError, quoted
from inferbus_loadtest.perf.loops import Call
from inferbus_loadtest.perf.target import Model, Target

MAX_SAMPLES = 4096
MAX_BYTES = 2**30  # of one model's requests together; samples past it are left out
MAX_MADE_UP_ELEMENTS = 2**26  # in one input of one row


@dataclass(frozen=True)
class Inputs:
    paths: Sequence[Path] = ()  # with none, the values are made up
    zeros: bool = False
    shapes: Mapping[str, list[int]] = field(default_factory=dict)  # without the batch dimension
    batch_size: int = 1


@dataclass
class Traffic:
    model: Model
    calls: list[Call]
    batch_size: int
    configs: dict[Model, Config]  # its own first, then those of its steps
    notes: list[str]


async def prepare_traffic(target: Target, model: Model, inputs: Inputs, timeout_s: float) -> Traffic:
    """Sends one request, so that a mistake shows before any measuring."""
    try:
        async with asyncio.timeout(timeout_s):
            configs = await configs_within(target, model)
        calls = [target.prepare(model, tensors) for tensors in requests_for(model, configs[model], inputs)]
        async with asyncio.timeout(timeout_s):
            await _try(calls[0], model, inputs)
    except TimeoutError:
        raise SetupError(f"model {model} gave no answer in {timeout_s:g} s; raise --timeout") from None
    except InferError as error:
        raise SetupError(f"{error}" + " (see --api-key)" * (error.code is Code.UNAUTHENTICATED)) from None
    return Traffic(
        model, calls, inputs.batch_size, configs, list(_notes(_shaped(model, configs[model], inputs), inputs))
    )


def requests_for(model: Model, config: Config, inputs: Inputs) -> Iterator[list[Tensor]]:
    return _requests(_samples(_shaped(model, config, inputs), inputs), inputs.batch_size)


async def configs_within(target: Target, model: Model) -> dict[Model, Config]:
    configs = {model: await target.config(model)}
    waiting = steps_of(configs[model])
    for step in waiting:
        if step not in configs:
            try:
                configs[step] = await target.config(step)
            except InferError:  # a key may open an ensemble and not its steps
                continue
            waiting += steps_of(configs[step])
    return configs


def steps_of(config: Config) -> list[Model]:
    steps = config.get("ensemble_scheduling", {}).get("step", ())
    return [Model(s["model_name"], str(s["model_version"]) if int(s["model_version"]) >= 0 else "") for s in steps]


async def _try(call: Call, model: Model, inputs: Inputs) -> None:
    try:
        await call()
    except InferError as error:
        fix = "" if inputs.paths else "\nIts inputs were made up; if that is the cause, give --input-data or --shape."
        raise SetupError(f"model {model} refused the first request: {error}{fix}") from None


def _shaped(model: Model, config: Config, inputs: Inputs) -> Config:
    if "sequence_batching" in config or config.get("model_transaction_policy", {}).get("decoupled"):
        raise SetupError(f"model {model} takes sequences or is decoupled; only plain requests can be measured")
    if not config.get("input"):
        raise SetupError(f"the server names no inputs for model {model}, so no request can be made")
    if inputs.batch_size > max(1, most := config.get("max_batch_size", 0)):
        raise SetupError(f"--batch-size is {inputs.batch_size}, but the max_batch_size of model {model} is {most}")
    tensors = []
    for tensor in config["input"]:
        dims = [int(size) for size in tensor["dims"]]
        shape = inputs.shapes.get(tensor["name"], dims)
        if len(shape) != len(dims) or any(dim not in (-1, size) for dim, size in zip(dims, shape, strict=True)):
            raise SetupError(
                f"--shape of {quoted(tensor['name'])} is {shape}; without a batch dimension, the model takes {dims}"
            )
        elements = np.prod([MADE_UP_SIZE if size < 0 else size for size in shape], dtype=float)
        if not inputs.paths and elements > MAX_MADE_UP_ELEMENTS:
            raise SetupError(f"input {quoted(tensor['name'])} is too large to make up; give a smaller --shape")
        tensors.append({"optional": False, **tensor, "dims": shape})
    return {**config, "max_batch_size": most, "input": tensors}


def _samples(config: Config, inputs: Inputs) -> list[Sample]:
    if inputs.paths:
        return read_samples(inputs.paths, config, MAX_SAMPLES)
    samples = made_up_samples(config, {})
    if inputs.zeros:
        for array in (array for sample in samples for array in sample.inputs.values()):
            array.fill(b"" if array.dtype == object else 0)
    return samples


def _requests(samples: list[Sample], rows: int) -> Iterator[list[Tensor]]:
    """Each holds the next samples, or one sample several times where their shapes differ."""
    room = MAX_BYTES
    for first, sample in enumerate(samples):
        arrays = sample.inputs
        if rows > 1:
            if sum(array.nbytes for array in arrays.values()) * rows > MAX_BYTES:
                raise SetupError(f"a request would have more than {MAX_BYTES} bytes; lower --batch-size")
            group = [samples[(first + row) % len(samples)].inputs for row in range(rows)]
            group = group if all(_shapes(each) == _shapes(arrays) for each in group) else [arrays] * rows
            arrays = {name: np.concatenate([each[name] for each in group]) for name in arrays}
        yield (tensors := [from_array(name, array) for name, array in arrays.items()])
        if (room := room - sum(len(tensor.view()) for tensor in tensors)) <= 0:
            return


def _shapes(arrays: dict[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _notes(config: Config, inputs: Inputs) -> Iterator[str]:
    if not inputs.paths and (open_ended := [t["name"] for t in config["input"] if -1 in t["dims"]]):
        yield f"dimensions of any size in {quoted(open_ended)} were made {MADE_UP_SIZE}; give --shape or --input-data"
    if not inputs.paths and any(tensor["data_type"] == "TYPE_STRING" for tensor in config["input"]):
        yield "every text is the same short one, which may be far cheaper than real ones; give --input-data"
    if config.get("response_cache", {}).get("enable"):
        yield "the model has a response cache, and the inputs repeat, so this may measure only the cache"

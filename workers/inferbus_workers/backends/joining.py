"""For runtimes that take a whole batch as one set of arrays: join the requests, run once, split the outputs."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from inferbus.protocol.arrays import DTYPES, Array
from inferbus.protocol.datatypes import from_config_type
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus_workers.backends.base import Arrays, Config, Item, model_dims

Run = Callable[[Arrays, list[str]], Arrays]


def concatenate(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class Joiner:
    def __init__(
        self, config: Config, join: Callable[[list[Array]], Array] = concatenate, scalars: Iterable[str] = ()
    ) -> None:
        """`scalars` are the inputs that the model takes without dimensions, which a config has to give as [1]."""
        self._scalars = tuple(scalars)
        self._single_shapes = {
            tensor["name"]: (1,) * len(dims)
            for tensor in config["output"]
            if (dims := model_dims(tensor)) and set(dims) <= {1, -1}
        }
        self._concatenate = join
        self._model = config["name"]
        self._batches = config["max_batch_size"] > 0
        self._ragged = {tensor["name"] for tensor in config["input"] if tensor["allow_ragged_batch"]}
        self._batch_inputs = config["batch_input"]
        self._scattered = {name: e["source_input"][0] for e in config["batch_output"] for name in e["target_name"]}

    def execute(self, batch: Sequence[Item], run: Run) -> list[Arrays]:
        wanted = list(dict.fromkeys(name for item in batch for name in item.outputs))
        inputs = {name: self._join(name, batch) for name in batch[0].inputs}
        for entry in self._batch_inputs:
            inputs |= dict.fromkeys(entry["target_name"], _describe_batch(entry, batch))
        if self._scalars and (varied := self._make_scalars(inputs)):
            if len(batch) == 1:
                raise invalid(f"input {quoted(varied)} differs between rows; the model takes one value for them all")
            return [_copied(self.execute([item], run)[0]) for item in batch]
        outputs = run(inputs, wanted)
        if not self._batches:
            for name, shape in self._single_shapes.items():
                if name in outputs and not outputs[name].ndim:
                    outputs[name] = outputs[name].reshape(shape)
            return [outputs]
        parts = {name: self._split(name, outputs[name], batch) for name in wanted}
        return [{name: parts[name][index] for name in item.outputs} for index, item in enumerate(batch)]

    def _make_scalars(self, inputs: Arrays) -> str | None:
        """Give the name of an input that has more than one value, if there is one."""
        for name in self._scalars:
            if name in inputs:
                values = inputs[name].reshape(-1)
                if not values.size or (values.size > 1 and (values[1:] != values[0]).any()):
                    return name
                inputs[name] = values[:1].reshape(())
        return None

    def _split(self, name: str, output: Array, batch: Sequence[Item]) -> list[Array]:
        source = self._scattered.get(name)
        sizes = [item.inputs[source].size if source else item.rows for item in batch]
        joined, ends = output.reshape(-1) if source else output, list(itertools.accumulate(sizes))
        if joined.shape[:1] != (ends[-1],):
            expected = f"{ends[-1]} elements, as in {quoted(source)}" if source else f"a first dimension of {ends[-1]}"
            raise InferError(
                Code.INTERNAL,
                f"model {quoted(self._model)} gave output {quoted(name)} with shape {list(output.shape)}; this batch "
                f"expects {expected}. A model that does not batch needs max_batch_size: 0",
            )
        parts = [joined[end - size : end] for size, end in zip(sizes, ends, strict=True)]
        return [part.reshape(i.inputs[source].shape) for part, i in zip(parts, batch, strict=True)] if source else parts

    def _join(self, name: str, batch: Sequence[Item]) -> np.ndarray:
        arrays = [item.inputs[name] for item in batch]
        if name in self._ragged:  # as in Triton, the model gets all their elements in one dimension
            arrays = [array.reshape(-1) for array in arrays]
        return self._concatenate(arrays)


def _copied(arrays: Arrays) -> Arrays:
    """A runtime's outputs may lie in buffers that its next run fills again."""
    return {name: array.copy() for name, array in arrays.items()}


def _describe_batch(entry: Config, batch: Sequence[Item]) -> Array:
    """Triton's batch_input, which tells a model where each request lies in a ragged input."""
    sources = [item.inputs[entry["source_input"][0]] for item in batch]
    sizes, dtype = [source.size for source in sources], DTYPES[from_config_type(entry["data_type"])]
    match entry["kind"]:
        case "BATCH_ELEMENT_COUNT":
            return np.array(sizes, dtype)
        case "BATCH_ACCUMULATED_ELEMENT_COUNT":
            return np.cumsum(sizes, dtype=dtype)
        case "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
            return np.cumsum([0, *sizes], dtype=dtype)
        case "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
            return np.zeros(max(sizes), dtype)
    shapes = np.array([source.shape[1:] for source in sources for _ in range(len(source))], dtype)
    return shapes if entry["kind"] == "BATCH_ITEM_SHAPE" else shapes.reshape(-1)


def decode_strings(name: str, array: Array) -> Array:
    """For runtimes that take text where the protocol has bytes."""
    try:
        return np.array([value.decode() for value in array.ravel()], object).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise invalid(f"input {quoted(name)} holds {quoted(error.object[:100])}; this model expects UTF-8") from None

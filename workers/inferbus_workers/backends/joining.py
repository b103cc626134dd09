"""For runtimes that take a whole batch as one set of arrays: join the requests, run once, split the outputs."""

from collections.abc import Callable, Sequence

import numpy as np

from inferbus.errors import Code, InferError, quoted
from inferbus_workers.backends.base import Arrays, Config, Item

Run = Callable[[Arrays, list[str]], Arrays]


class Joiner:
    def __init__(self, config: Config) -> None:
        self._model = config["name"]
        self._batches = config["max_batch_size"] > 0
        self._ragged = {tensor["name"] for tensor in config["input"] if tensor["allow_ragged_batch"]}

    def execute(self, batch: Sequence[Item], run: Run) -> list[Arrays]:
        wanted = list(dict.fromkeys(name for item in batch for name in item.outputs))
        outputs = run({name: self._join(name, batch) for name in batch[0].inputs}, wanted)
        if not self._batches:
            return [outputs]
        rows = sum(item.rows for item in batch)
        for name in wanted:
            if outputs[name].shape[:1] != (rows,):
                raise InferError(
                    Code.INTERNAL,
                    f"model {quoted(self._model)} gave output {quoted(name)} with shape {list(outputs[name].shape)} "
                    f"for a batch of {rows}; expected the batch as its first dimension, or max_batch_size: 0",
                )
        results, start = [], 0
        for item in batch:
            results.append({name: outputs[name][start : start + item.rows] for name in item.outputs})
            start += item.rows
        return results

    def _join(self, name: str, batch: Sequence[Item]) -> np.ndarray:
        arrays = [item.inputs[name] for item in batch]
        if name in self._ragged:  # as in Triton, the model gets all their elements in one dimension
            arrays = [array.reshape(-1) for array in arrays]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

"""PyTorch, on the CPU: TorchScript, and both kinds of `.pt2` archive."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from inferbus.arrays import DTYPES, Array
from inferbus.errors import Code, InferError, quoted
from inferbus_workers.backends import completion
from inferbus_workers.backends.base import Arrays, Config, Item, ModelSpec
from inferbus_workers.backends.ignored import warn_of_others
from inferbus_workers.backends.joining import Joiner
from inferbus_workers.backends.strings import decode_strings
from inferbus_workers.backends.torch_programs import load_program


class TorchBackend:
    def __init__(self, spec: ModelSpec) -> None:
        warn_of_others(
            spec, "INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT", "INFERENCE_MODE", "DISABLE_OPTIMIZED_EXECUTION"
        )
        torch.set_num_threads(spec.whole_parameter("INTRA_OP_THREAD_COUNT", 0) or spec.threads)
        torch.set_num_interop_threads(spec.whole_parameter("INTER_OP_THREAD_COUNT", 0) or 1)
        self._file = spec.file
        self._inference_mode = spec.switch_parameter("INFERENCE_MODE", True)
        self._optimized = not spec.switch_parameter("DISABLE_OPTIMIZED_EXECUTION", False)
        self._program = load_program(spec.file)

    def complete_config(self, config: Config) -> Config:
        if config["input"] and config["output"]:
            return config
        inputs, outputs = self._program.describe()
        return completion.complete(config, () if config["input"] else inputs, outputs)

    def start(self, config: Config) -> None:
        self._program.bind(config)
        self._joiner = Joiner(config)

    def execute(self, batch: Sequence[Item]) -> list[Arrays]:
        return self._joiner.execute(batch, self._run)

    def stop(self) -> None:
        del self._program

    def _run(self, inputs: Arrays, wanted: list[str]) -> Arrays:
        # These modes belong to a thread, so they are entered for each batch.
        without_gradients = torch.inference_mode() if self._inference_mode else torch.no_grad()
        with without_gradients, torch.jit.optimized_execution(self._optimized):  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
            outputs = self._program.run({name: _to_runtime(name, array) for name, array in inputs.items()})
            return {name: self._from_runtime(name, outputs.get(name)) for name in wanted}

    def _from_runtime(self, name: str, value: Any) -> Array:
        if isinstance(value, torch.Tensor):
            if value.dtype == torch.bfloat16:
                return value.detach().view(torch.int16).numpy().view(DTYPES["BF16"])
            return value.numpy(force=True)
        if isinstance(value, list) and all(isinstance(element, str) for element in value):
            return np.array(value, object)
        found = "nothing" if value is None else f"a {type(value).__name__}"
        message = f"{self._file} gave {found} for output {quoted(name)}; expected a tensor or a list of strings"
        raise InferError(Code.INTERNAL, message)


def _to_runtime(name: str, array: Array) -> Any:
    if array.dtype == object:
        return decode_strings(name, array).ravel().tolist()
    if array.dtype == DTYPES["BF16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)

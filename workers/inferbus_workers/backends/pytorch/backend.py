"""PyTorch: TorchScript, and both kinds of `.pt2` archive."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from inferbus.protocol.arrays import DTYPES, Array
from inferbus.system.errors import Code, InferError, quoted
from inferbus_workers.backends import completion
from inferbus_workers.backends.base import Arrays, Config, Item, ModelSpec
from inferbus_workers.backends.cuda.graphs import warn_of_no_graphs
from inferbus_workers.backends.failures import device_errors
from inferbus_workers.backends.ignored import warn_of_others
from inferbus_workers.backends.joining import Joiner, concatenate, decode_strings
from inferbus_workers.backends.pytorch.cuda_runner import TorchRunner
from inferbus_workers.backends.pytorch.programs import Compiled, Exported, Program, load_program
from inferbus_workers.backends.threads import PerInstance

_PARAMETERS = ("INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT", "INFERENCE_MODE", "DISABLE_OPTIMIZED_EXECUTION")


class TorchBackend:
    def __init__(self, spec: ModelSpec) -> None:
        warn_of_others(spec, *_PARAMETERS, *(() if spec.gpu is None else ("ENABLE_CACHE_CLEANING",)))
        torch.set_num_threads(spec.whole_parameter("INTRA_OP_THREAD_COUNT", 0) or spec.threads)
        with contextlib.suppress(RuntimeError):  # it can be set once, by the first model of a process
            torch.set_num_interop_threads(spec.whole_parameter("INTER_OP_THREAD_COUNT", 0) or 1)
        self._spec = spec
        self._gpu = None if spec.gpu is None else TorchRunner(spec)
        self._file = self._gpu.file if self._gpu else spec.file
        self._cleans_cache = spec.switch_parameter("ENABLE_CACHE_CLEANING", False)
        self._inference_mode = spec.switch_parameter("INFERENCE_MODE", True)
        self._optimized = not spec.switch_parameter("DISABLE_OPTIMIZED_EXECUTION", False)
        # As in Triton, a KIND_MODEL keeps its weights where they were saved, and moves its inputs itself.
        device = self._gpu.device if self._gpu else None if spec.instance_kind == "MODEL" else torch.device("cpu")
        self._load = partial(load_program, self._file, device)
        with device_errors():
            self._program = self._load()

    def complete_config(self, config: Config) -> Config:
        if config["input"] and config["output"]:
            return config
        inputs, outputs = self._program.describe()
        return completion.complete(config, () if config["input"] else inputs, outputs)

    def start(self, config: Config) -> None:
        self._program.bind(config)
        self._joiner = Joiner(config, self._gpu.join if self._gpu else concatenate, self._program.scalars())
        spec, with_graphs = self._spec, bool(self._gpu and self._gpu.settings.graphs)
        with device_errors():
            keeps_state = (spec.instances > 1 or with_graphs) and self._program.keeps_state()
            copies = spec.lanes if keeps_state and spec.instances > 1 else 1
            self._programs = programs = PerInstance(self._program, partial(self._load_bound, config), copies)
        if with_graphs and isinstance(self._program, Compiled):
            with_graphs = False
            warn_of_no_graphs(spec, "a compiled .pt2 waits for the GPU as it runs")
        elif with_graphs and keeps_state:
            with_graphs = False
            warn_of_no_graphs(spec, "it keeps state, which the extra runs of a capture would change")
        if self._gpu:
            self._gpu.start(config, lambda values: programs.mine().run(values), with_graphs)

    def unchecked_tensors(self) -> tuple[list[completion.Declared], list[completion.Declared]] | None:
        """For `inferbus check`: an exported .pt2 starts on names alone, and refuses a wrong type or shape later."""
        return self._program.describe_bound() if isinstance(self._program, Exported) else None

    def execute(self, batch: Sequence[Item]) -> list[Arrays]:
        if self._gpu is None:
            return self._joiner.execute(batch, self._run)
        with device_errors():
            self._gpu.enter()
            results = self._joiner.execute(batch, self._run)
            if self._cleans_cache:
                torch.cuda.empty_cache()
            return results

    def stop(self) -> None:
        del self._program, self._programs, self._joiner, self._gpu
        torch.cuda.empty_cache()  # other models may live on in this process

    def _load_bound(self, config: Config) -> Program:
        (program := self._load()).bind(config)
        return program

    def _run(self, inputs: Arrays, wanted: list[str]) -> Arrays:
        # These modes belong to a thread, so they are entered for each batch.
        without_gradients = torch.inference_mode() if self._inference_mode else torch.no_grad()
        with without_gradients, torch.jit.optimized_execution(self._optimized):  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
            values = {name: _to_runtime(name, array) for name, array in inputs.items()}
            outputs = self._gpu.run(values, wanted) if self._gpu else self._programs.mine().run(values)
            return {name: self._from_runtime(name, outputs) for name in wanted}

    def _from_runtime(self, name: str, outputs: dict[str, Any]) -> Array:
        if isinstance(value := outputs.get(name), torch.Tensor):
            if value.dtype == torch.bfloat16:
                return value.detach().view(torch.int16).numpy(force=True).view(DTYPES["BF16"])
            return value.numpy(force=True)
        if isinstance(value, list) and all(isinstance(element, str) for element in value):
            return np.array(value, object)
        found = "nothing" if value is None else f"a {type(value).__name__}"
        message = f"{self._file} gave {found} for output {quoted(name)}; expected a tensor or a list of strings"
        if value is None and (given := [key for key, each in outputs.items() if each is not None]):
            message += f". It gave {quoted(given)}; correct the name in config.pbtxt"
        raise InferError(Code.INTERNAL, message)


def _to_runtime(name: str, array: Array) -> Any:
    if array.dtype == object:
        return decode_strings(name, array).ravel().tolist()
    if array.dtype == DTYPES["BF16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)

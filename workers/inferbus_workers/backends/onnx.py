"""ONNX Runtime, on the CPU."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from inferbus.arrays import DTYPES, Array
from inferbus.errors import LoadError, invalid, quoted
from inferbus_workers.backends import completion
from inferbus_workers.backends.base import Arrays, Config, Item, ModelSpec
from inferbus_workers.backends.ignored import warn_of_others
from inferbus_workers.backends.joining import Joiner
from inferbus_workers.backends.strings import decode_strings

_DATATYPES = {f"tensor({dtype.name})": name for name, dtype in DTYPES.items()} | {
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    "tensor(string)": "BYTES",
}
_PARAMETERS = (
    "intra_op_thread_count",
    "inter_op_thread_count",
    "execution_mode",
    "enable_mem_arena",
    "enable_mem_pattern",
    "session.",
)
_ONNX_BFLOAT16 = 16
_GRAPH_LEVELS = {  # by Triton's optimization.graph.level
    -1: ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    1: ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    2: ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
}


class OnnxBackend:
    def __init__(self, spec: ModelSpec) -> None:
        self._file = str(Path(spec.file, "model.onnx")) if Path(spec.file).is_dir() else spec.file
        options = _session_options(spec)
        try:
            self._session = ort.InferenceSession(self._file, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # the runtime's errors share no other base
            raise LoadError(f"{self._file}: {error}") from None
        self._inputs = [self._declared(node) for node in self._session.get_inputs()]
        self._inputs += [self._declared(node, optional=True) for node in self._session.get_overridable_initializers()]
        self._outputs = [self._declared(node) for node in self._session.get_outputs() if node.type in _DATATYPES]
        self._bfloat16_outputs = {tensor.name for tensor in self._outputs if tensor.datatype == "BF16"}

    def complete_config(self, config: Config) -> Config:
        return completion.complete(config, self._inputs, self._outputs)

    def start(self, config: Config) -> None:
        completion.check(config, self._inputs, self._outputs, self._file)
        self._joiner = Joiner(config)

    def execute(self, batch: Sequence[Item]) -> list[Arrays]:
        return self._joiner.execute(batch, self._run)

    def stop(self) -> None:
        del self._session

    def _run(self, inputs: Arrays, wanted: list[str]) -> Arrays:
        feed = {name: _to_runtime(name, array) for name, array in inputs.items()}
        try:
            if self._bfloat16_outputs.isdisjoint(wanted):
                return dict(zip(wanted, self._session.run(wanted, feed), strict=True))
            values = {
                n: v if isinstance(v, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(v) for n, v in feed.items()
            }
            return dict(zip(wanted, map(_from_runtime, self._session.run_with_ort_values(wanted, values)), strict=True))
        except InvalidArgument as error:
            raise invalid(f"the model refused the inputs {list(inputs)}: {error}") from None

    def _declared(self, node: Any, optional: bool = False) -> completion.Declared:
        if node.type not in _DATATYPES:
            raise LoadError(f"{self._file}: input {quoted(node.name)} is a {node.type}, which no request can carry")
        # The runtime reports a scalar and an unknown rank alike, as no dimensions.
        shape = [size if isinstance(size, int) and size >= 0 else -1 for size in node.shape] or None
        return completion.Declared(node.name, _DATATYPES[node.type], shape, optional)


def _session_options(spec: ModelSpec) -> Any:
    warn_of_others(spec, *_PARAMETERS)
    options = ort.SessionOptions()
    # The instances share one pool, and each adds its own thread to it.
    default_threads = max(1, spec.cores - spec.lanes + 1)
    options.intra_op_num_threads = spec.whole_parameter("intra_op_thread_count", 0) or default_threads
    options.inter_op_num_threads = spec.whole_parameter("inter_op_thread_count", 0) or 1
    if spec.whole_parameter("execution_mode", 0):
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.enable_cpu_mem_arena = spec.switch_parameter("enable_mem_arena", True)
    options.enable_mem_pattern = spec.switch_parameter("enable_mem_pattern", True)
    level = spec.config["optimization"].get("graph", {}).get("level", 0)
    options.graph_optimization_level = _GRAPH_LEVELS.get(level, ort.GraphOptimizationLevel.ORT_ENABLE_ALL)
    # Spinning between operators is faster; spinning between requests would burn an idle server's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for key in spec.config["parameters"]:
        if key.startswith("session."):
            options.add_session_config_entry(key, spec.parameter(key))
    return options


def _to_runtime(name: str, array: Array) -> Any:
    if array.dtype == object:
        return decode_strings(name, array)
    if array.dtype == DTYPES["BF16"]:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return array


def _from_runtime(value: Any) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        array: Array = value.numpy().copy()
        return array
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(raw, DTYPES["BF16"]).reshape(value.shape())

"""ONNX Runtime."""

import ctypes
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from inferbus.protocol.arrays import DTYPES, ONNX_BFLOAT16, Array
from inferbus.system.errors import LoadError, invalid, quoted
from inferbus_workers.backends import completion, threads
from inferbus_workers.backends.base import Arrays, Config, Item, ModelSpec
from inferbus_workers.backends.failures import device_errors
from inferbus_workers.backends.ignored import warn_of_others
from inferbus_workers.backends.joining import Joiner, decode_strings
from inferbus_workers.backends.onnx import providers as onnx_providers
from inferbus_workers.backends.onnx.ranks import inputs_of_unknown_rank

if TYPE_CHECKING:
    from inferbus_workers.backends.onnx.cuda_runner import OnnxRunner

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
_FATAL = 4
_GRAPH_LEVELS = {  # by Triton's optimization.graph.level
    -1: ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    1: ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    2: ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
}


class OnnxBackend:
    def __init__(self, spec: ModelSpec) -> None:
        open_session = partial(_open_session, _session_options(spec))
        self._gpu: OnnxRunner | None = None
        if spec.gpu is None:
            self._file, session = _inside(spec.file), open_session(spec.file, ["CPUExecutionProvider"])
        else:
            from inferbus_workers.backends.onnx import cuda_runner  # which imports CuPy

            self._gpu = cuda_runner.OnnxRunner(spec, open_session)
            self._file, session = _inside(self._gpu.device.file), self._gpu.session
        self._inputs = [self._declared(node) for node in session.get_inputs()]
        self._inputs += [self._declared(node, optional=True) for node in session.get_overridable_initializers()]
        if any(tensor.shape is None for tensor in self._inputs):
            unranked = inputs_of_unknown_rank(self._file)
            self._inputs = [t if t.shape or t.name in unranked else t._replace(shape=[]) for t in self._inputs]
        self._outputs = [self._declared(node) for node in session.get_outputs() if node.type in _DATATYPES]
        # Strings cannot be bound to a GPU's memory, so for a model that has any the runtime does the copying.
        self._binds = all(tensor.datatype != "BYTES" for tensor in (*self._inputs, *self._outputs))
        self._session: Any = None if self._gpu and self._binds else session
        self._quietly = ort.RunOptions()
        self._quietly.log_severity_level = _FATAL  # or it prints an error that it also raises, with the value at fault
        self._bfloat16_outputs = {tensor.name for tensor in self._outputs if tensor.datatype == "BF16"}

    def complete_config(self, config: Config) -> Config:
        return completion.complete(config, self._inputs, self._outputs)

    def start(self, config: Config) -> None:
        completion.check(config, self._inputs, self._outputs, self._file)
        scalars = completion.scalars(self._inputs)
        if self._gpu and self._binds:
            self._gpu.start(config, {tensor.name: tensor.datatype for tensor in self._outputs})
            self._joiner = Joiner(config, self._gpu.device.join, scalars)
        else:
            self._joiner = Joiner(config, scalars=scalars)

    def execute(self, batch: Sequence[Item]) -> list[Arrays]:
        if self._gpu is None:
            return self._joiner.execute(batch, self._run)
        with device_errors():
            return self._gpu.perform(partial(self._joiner.execute, batch, self._gpu.run if self._binds else self._run))

    def stop(self) -> None:
        if self._gpu:
            self._gpu.stop()
        self._session = self._gpu = None

    def _run(self, inputs: Arrays, wanted: list[str]) -> Arrays:
        feed = {name: _to_runtime(name, array) for name, array in inputs.items()}
        try:
            if self._bfloat16_outputs.isdisjoint(wanted):
                return dict(zip(wanted, self._session.run(wanted, feed, self._quietly), strict=True))
            values = {
                n: v if isinstance(v, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(v) for n, v in feed.items()
            }
            results = self._session.run_with_ort_values(wanted, values, self._quietly)
            return dict(zip(wanted, map(_from_runtime, results), strict=True))
        except InvalidArgument as error:
            raise invalid(f"the model refused the inputs {list(inputs)}: {error}") from None

    def _declared(self, node: Any, optional: bool = False) -> completion.Declared:
        if node.type not in _DATATYPES:
            raise LoadError(f"{self._file}: input {quoted(node.name)} is a {node.type}, which no request can carry")
        # The runtime reports a scalar and an unknown rank alike, as no dimensions.
        shape = [size if isinstance(size, int) and size >= 0 else -1 for size in node.shape] or None
        return completion.Declared(node.name, _DATATYPES[node.type], shape, optional)


def _inside(file: str) -> str:
    return str(Path(file, "model.onnx")) if Path(file).is_dir() else file


def _open_session(options: Any, file: str, providers: list[Any]) -> Any:
    try:
        return ort.InferenceSession(_inside(file), options, providers, enable_fallback=False)
    except Exception as error:  # the runtime's errors share no other base
        raise LoadError(f"{_inside(file)}: {error}") from None


def _session_options(spec: ModelSpec) -> Any:
    warn_of_others(spec, *_PARAMETERS, *(() if spec.gpu is None else onnx_providers.PARAMETERS))
    options = ort.SessionOptions()
    fitting = threads.fitting_pool(spec.cores, spec.instances)
    may_crowd = spec.gpu is None and not threads.is_onnx_tuned(spec.config["parameters"])
    default_threads = threads.default_pool(spec.cores, spec.instances) if may_crowd else fitting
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
    if may_crowd and (spec.spare_lanes or default_threads > fitting):  # another batch can use those moments
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for key in spec.config["parameters"]:
        if key.startswith("session."):
            options.add_session_config_entry(key, spec.parameter(key))
    return options


def _to_runtime(name: str, array: Array) -> Any:
    if array.dtype == object:
        return decode_strings(name, array)
    if array.dtype == DTYPES["BF16"]:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), ONNX_BFLOAT16)
    return array


def _from_runtime(value: Any) -> Array:
    if value.element_type() != ONNX_BFLOAT16:
        array: Array = value.numpy().copy()
        return array
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(raw, DTYPES["BF16"]).reshape(value.shape())

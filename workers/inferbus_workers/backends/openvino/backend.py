"""OpenVINO, on the CPU."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from inferbus.config.parameters import ParameterError
from inferbus.protocol.arrays import DTYPES, Array, datatype_of, exact_numbers
from inferbus.system.errors import Code, InferError, LoadError, invalid, quoted
from inferbus_workers.backends import completion
from inferbus_workers.backends.base import Arrays, Config, Item, ModelSpec
from inferbus_workers.backends.joining import Joiner, decode_strings
from inferbus_workers.backends.openvino.model import DATATYPES, TYPES, Model, cause_of
from inferbus_workers.backends.openvino.runtime import ov
from inferbus_workers.backends.openvino.settings import compile_properties


class OpenVinoBackend:
    def __init__(self, spec: ModelSpec) -> None:
        self._file = spec.file
        self._properties = compile_properties(spec)
        self._core = ov.Core()
        self._core.set_property({"ENABLE_MMAP": False})  # or overwriting model.bin would change a model that serves
        if library := spec.parameter("CPU_EXTENSION_PATH"):
            try:
                self._core.add_extension(library)
            except RuntimeError as error:
                expected = f"expected the path of an OpenVINO extension: {cause_of(error)}"
                raise ParameterError("CPU_EXTENSION_PATH", f"is {quoted(library)}; {expected}") from None
        self._model = Model(self._core, spec)
        self._instance = threading.local()  # a request object serves one call at a time, and holds the model's state

    def complete_config(self, config: Config) -> Config:
        self._model.fit_shapes(config)
        inputs, outputs = self._model.describe()
        completion.require_ranks(config, inputs, outputs, self._file)
        return completion.complete(config, inputs, outputs)

    def start(self, config: Config) -> None:
        self._full_batch: int = config["max_batch_size"]
        self._model.fit_shapes(config)
        self._model.fit_types(config)
        self.check_tensors(config)
        try:
            self._compiled = self._core.compile_model(self._model.graph, "CPU", self._properties)
        except RuntimeError as error:
            raise LoadError(f"{self._file}: OpenVINO cannot compile it for the CPU: {cause_of(error)}") from None
        self._joiner = Joiner(config, scalars=completion.scalars(self._model.describe()[0]))
        del self._model.graph  # the compiled model has the weights that it needs

    def check_tensors(self, config: Config) -> None:
        """`inferbus check` asks this about each tensor in turn, since `start` can succeed only once."""
        inputs, outputs = ([self._as_served(tensor) for tensor in side] for side in self._model.describe())
        completion.check(config, inputs, outputs, self._file)

    def execute(self, batch: Sequence[Item]) -> list[Arrays]:
        return self._joiner.execute(batch, self._run)

    def stop(self) -> None:
        del self._instance, self._compiled

    def _as_served(self, tensor: completion.Declared) -> completion.Declared:
        if self._model.padded and tensor.shape and tensor.shape[0] == self._full_batch:
            return tensor._replace(shape=[-1, *tensor.shape[1:]])
        return tensor

    def _run(self, inputs: Arrays, wanted: list[str]) -> Arrays:
        model = self._model
        # The runtime would fill the gap with what the previous caller sent.
        if missing := [name for name in model.inputs if name not in inputs]:
            raise invalid(f"the inputs {missing} are missing, and an OpenVINO model needs them all")
        for name, datatype in model.narrowed_inputs.items():
            _converted(f"input {quoted(name)}", inputs[name], datatype, Code.INVALID_ARGUMENT)
        if not hasattr(self._instance, "request"):
            self._instance.request = self._compiled.create_infer_request()
        request = self._instance.request
        try:
            for name, array in inputs.items():
                full = _padded(array, self._full_batch) if name in model.padded else array
                request.set_input_tensor(model.inputs[name], _to_runtime(name, full))
            request.infer(share_outputs=True)
        except RuntimeError as error:
            shapes = {name: list(array.shape) for name, array in inputs.items()}
            raise invalid(f"the model refused the inputs {shapes}: {cause_of(error)}") from None
        outputs = {name: _from_runtime(request.get_output_tensor(model.outputs[name])) for name in wanted}
        if model.padded:
            rows = len(inputs[min(model.padded)])
            outputs |= {name: each[:rows] for name, each in outputs.items() if each.shape[:1] == (self._full_batch,)}
        for name in model.narrowed_outputs.keys() & wanted:
            outputs[name] = _converted(
                f"output {quoted(name)}", outputs[name], model.narrowed_outputs[name], Code.INTERNAL
            )
        return outputs


def _converted(what: str, array: Array, datatype: str, code: Code) -> Array:
    """The runtime would wrap or truncate a number that does not fit."""
    try:
        return exact_numbers(array, datatype)
    except ValueError as expected:
        raise InferError(code, f"{what} would change as it becomes {datatype}; expected {expected}") from None


def _padded(array: Array, rows: int) -> Array:
    # A real row is valid for any model, which zeros need not be.
    return np.concatenate([array, np.repeat(array[-1:], rows - len(array), axis=0)])


def _to_runtime(name: str, array: Array) -> Any:
    """Give a copy, since the request keeps its tensors and the sender wants its memory back."""
    if array.dtype == object:
        if any(value.endswith(b"\0") for value in array.flat):
            raise invalid(f"input {quoted(name)} has a string that ends in a zero byte, which OpenVINO would drop")
        tensor = ov.Tensor(decode_strings(name, array).ravel().tolist())
        tensor.shape = ov.Shape(array.shape)
        return tensor
    tensor = ov.Tensor(TYPES[datatype_of(name, array)], ov.Shape(array.shape))
    np.copyto(tensor.data.view(array.dtype), array)
    return tensor


def _from_runtime(tensor: Any) -> Array:
    datatype = DATATYPES[tensor.element_type.get_type_name()]
    array: Array = (
        tensor.bytes_data.astype(object) if datatype == "BYTES" else tensor.data.view(DTYPES[datatype]).copy()
    )
    return array

import base64
import json
from pathlib import Path

import fake_device

from tensorrt._types import BuilderFlag, DataType, Dims, fail

_DATATYPES = {1: "FLOAT", 2: "UINT8", 3: "INT8", 6: "INT32", 7: "INT64", 9: "BOOL", 10: "HALF", 16: "BF16", 17: "FP8"}


class ITensor:
    def __init__(self, value, is_shape_tensor):
        declared = value.type.tensor_type
        self.name = value.name
        self.dtype = DataType[_DATATYPES[declared.elem_type]]
        self.shape = Dims(size.dim_value or -1 for size in declared.shape.dim)
        self.is_shape_tensor = is_shape_tensor


class INetworkDefinition:
    def __init__(self):
        self._model, self._inputs, self._outputs = None, [], []

    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._errors = network, []

    num_errors = property(lambda self: len(self._errors))

    def get_error(self, index):
        return self._errors[index]

    def parse_from_file(self, model):
        return self.parse(Path(model).read_bytes(), model)

    def parse(self, model, path=None):
        import onnx

        try:
            parsed = onnx.load(path) if path else onnx.load_from_string(bytes(model))
            graph = parsed.graph
            shapes = {node.input[1] for node in graph.node if node.op_type in ("Reshape", "Expand")}
            shapes |= {node.output[0] for node in graph.node if node.op_type == "Shape"}
            weights = {tensor.name for tensor in graph.initializer}
            self._network._inputs = [ITensor(v, v.name in shapes) for v in graph.input if v.name not in weights]
            self._network._outputs = [ITensor(value, value.name in shapes) for value in graph.output]
            self._network._model = parsed
        except Exception as error:
            self._errors.append(f"UNSUPPORTED_NODE: {error!r}")
        return not self._errors


class IOptimizationProfile:
    def __init__(self):
        self._shapes, self._values = {}, {}

    def set_shape(self, input, min, opt, max):
        if any(not 0 <= a <= b <= c for a, b, c in zip(min, opt, max, strict=True)):
            raise ValueError("Shape provided for min is inconsistent with other shapes.")
        self._shapes[input] = [list(min), list(opt), list(max)]

    def set_shape_input(self, input, min, opt, max):
        self._values[input] = [list(min), list(opt), list(max)]


class IBuilderConfig:
    def __init__(self):
        self._profiles, self._flags = [], set()

    def set_memory_pool_limit(self, pool, pool_size):
        fake_device.note(f"{pool.name} of {pool_size}")

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return len(self._profiles) - 1


class IHostMemory(bytes):
    nbytes = property(len)


class Builder:
    def __init__(self, logger):
        fake_device.count()
        self._logger = logger

    def create_network(self, flags=0):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        profiles = config._profiles or [IOptimizationProfile()]
        for tensor in network._inputs:
            for profile in profiles:
                if (-1 in tensor.shape and tensor.name not in profile._shapes) or (
                    tensor.is_shape_tensor and tensor.name not in profile._values
                ):
                    return fail(self._logger, f"input {tensor.name} is missing from an optimization profile", None)
        data_dependent = set()
        for node in network._model.graph.node:
            if node.op_type == "NonZero" or data_dependent.intersection(node.input):
                data_dependent.update(node.output)
        tensors = {
            tensor.name: {
                "mode": mode,
                "dtype": tensor.dtype.name,
                "shape": list(tensor.shape),
                "format": "LINEAR",
                "is_shape": tensor.is_shape_tensor,
                "data_dependent": tensor.name in data_dependent,
            }
            for mode, side in (("INPUT", network._inputs), ("OUTPUT", network._outputs))
            for tensor in side
        }
        plan = {
            "model": base64.b64encode(network._model.SerializeToString()).decode(),
            "tensors": tensors,
            "profiles": [{"shapes": profile._shapes, "values": profile._values} for profile in profiles],
            "host_code": BuilderFlag.VERSION_COMPATIBLE in config._flags,
        }
        return IHostMemory(json.dumps(plan).encode())

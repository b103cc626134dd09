"""Builds a plan from an ONNX file, with TensorRT 10 or 11."""

from collections.abc import Mapping
from pathlib import Path

import tensorrt as trt
from cupy import cuda

from inferbus.system.errors import SetupError, quoted
from inferbus_workers.tools.optimize.job import Bounds

_logger = trt.Logger(trt.Logger.WARNING)  # it must outlive all that TensorRT makes


def build_plan(source: Path, target: Path, profile: Mapping[str, Bounds], gpu: int) -> None:
    cuda.runtime.setDevice(gpu)  # TensorRT builds for the current device, and may crash if there is none
    trt.init_libnvinfer_plugins(_logger, "")
    builder = trt.Builder(_logger)
    # Precision then comes from the graph's own types, which is all that TensorRT 11 allows.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _logger)
    if not parser.parse_from_file(str(source)):
        reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise SetupError(f"TensorRT cannot read the model: {reasons}")
    config, shapes = builder.create_builder_config(), builder.create_optimization_profile()
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    for tensor in inputs:
        if tensor.is_shape_tensor or tensor.name not in profile:
            what = "a shape tensor" if tensor.is_shape_tensor else "not in the config"
            raise SetupError(f"input {quoted(tensor.name)} is {what}; build this plan with trtexec")
    if dynamic := [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]:
        for name in dynamic:
            shapes.set_shape(name, *profile[name])
        if config.add_optimization_profile(shapes) < 0:
            raise SetupError(f"TensorRT refuses the shapes {profile}")
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise SetupError("TensorRT could not build the plan, for the reasons above")
    target.write_bytes(memoryview(plan))

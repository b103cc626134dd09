"""Turns each model.onnx in a repository into a model.plan, by the profiles.json beside it."""

import json
import sys
from pathlib import Path

import tensorrt as trt

LOGGER = trt.Logger(trt.Logger.ERROR)


def build(source, profiles):
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    assert parser.parse_from_file(str(source)), [str(parser.get_error(i)) for i in range(parser.num_errors)]
    inputs = {tensor.name: tensor for tensor in map(network.get_input, range(network.num_inputs))}
    config = builder.create_builder_config()
    for bounds in profiles:
        profile = builder.create_optimization_profile()
        for name, three in bounds.items():
            (profile.set_shape_input if inputs[name].is_shape_tensor else profile.set_shape)(name, *three)
        config.add_optimization_profile(profile)
    return bytes(builder.build_serialized_network(network, config))


if __name__ == "__main__":
    for path in list(Path(sys.argv[1]).glob("*/*/profiles.json")):
        path.with_name("model.plan").write_bytes(build(path.with_name("model.onnx"), json.loads(path.read_text())))
        path.with_name("model.onnx").unlink()
        path.unlink()

"""Small ONNX networks with random weights, for the commands that convert them."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def classifier(opset=17, side=8, gain=1.0):
    """Takes X [N, 3, side, side], and gives the scores Y [N, 10]. Its nodes have no names."""
    random = np.random.default_rng(0)
    shapes = {"filters": (32, 3, 3, 3), "bias": (32,), "hidden": (32, 256), "last": (10, 256)}
    weights = {name: random.standard_normal(shape, np.float32) * np.float32(gain) for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Conv", ["X", "filters", "bias"], ["features"]),
        helper.make_node("Relu", ["features"], ["positive"]),
        helper.make_node("GlobalAveragePool", ["positive"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("MatMul", ["flat", "hidden"], ["wide"]),
        helper.make_node("Gemm", ["wide", "last"], ["Y"], transB=1),
    ]
    return _model(nodes, ["N", 3, side, side], ["N", 10], weights, opset)


def with_outliers():
    """Takes X [N, 64]. Two channels inside are 300 times the others, and matter no more, as in a transformer."""
    scales = np.ones(64, np.float32)
    scales[:2] = 300
    matrix = np.random.default_rng(0).standard_normal((64, 16), np.float32)
    nodes = [helper.make_node("Mul", ["X", "scales"], ["big"]), helper.make_node("MatMul", ["big", "matrix"], ["Y"])]
    return _model(nodes, ["N", 64], ["N", 16], {"scales": scales, "matrix": matrix / scales[:, None]}, 17)


def images(count, side=8):
    return np.random.default_rng(1).random((count, 3, side, side), np.float32)


def _model(nodes, x, y, weights, opset):
    inputs, outputs = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape)] for n, shape in (("X", x), ("Y", y))
    )
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "network", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)

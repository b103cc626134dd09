"""Writes the sample model in each backend's format."""

from pathlib import Path
from typing import Any

from inferbus.protocol.arrays import Array
from inferbus_workers.tools.doctor.sample_model import CLASSES, DIMS, FILTERS, IMAGES, INPUT, MATRIX, OUTPUT

# A Python model computes in NumPy. On a GPU, CuPy compiles a kernel for its last step and hands the result over.
_PYTHON = """
import triton_python_backend_utils as pb_utils
from inferbus_workers.tools.doctor.sample_model import INPUT, OUTPUT, answer

class TritonPythonModel:
    def initialize(self, args):
        self.on_gpu = args["model_instance_kind"] == "GPU"

    def execute(self, requests):
        y = answer(pb_utils.get_input_tensor_by_name(requests[0], INPUT).as_numpy())
        if self.on_gpu:
            import cupy
            return [pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack(OUTPUT, cupy.asarray(y / 2) * 2)])]
        return [pb_utils.InferenceResponse([pb_utils.Tensor(OUTPUT, y)])]
"""


def write_python(folder: Path) -> Path:
    (path := folder / "model.py").write_text(_PYTHON)
    return path


def write_torchscript(folder: Path) -> Path:
    import torch

    layers = torch.nn.Conv2d(3, 4, 3, bias=False), torch.nn.Linear(len(MATRIX), CLASSES, bias=False)
    for layer, weights in zip(layers, (FILTERS, MATRIX.T.copy()), strict=True):
        layer.weight.data = torch.from_numpy(weights)
    network = torch.nn.Sequential(layers[0], torch.nn.ReLU(), torch.nn.Flatten(), layers[1])
    trace: Any = torch.jit.trace
    trace(network, torch.from_numpy(IMAGES)).save(path := folder / "model.pt")
    return path


def write_saved_model(folder: Path) -> Path:
    import tensorflow as tf

    def network(x: Any) -> dict[str, Any]:
        features = tf.nn.conv2d(tf.transpose(x, (0, 2, 3, 1)), FILTERS.transpose(2, 3, 1, 0), 1, "VALID")
        return {OUTPUT: tf.reshape(tf.nn.relu(tf.transpose(features, (0, 3, 1, 2))), (-1, len(MATRIX))) @ MATRIX}

    serve = tf.function(network, input_signature=[tf.TensorSpec([None, *DIMS], tf.float32, INPUT)])
    tf.saved_model.save(tf.Module(), str(path := folder / "model.savedmodel"), serve.get_concrete_function())
    return path


def write_onnx(folder: Path) -> Path:
    """By the field numbers of onnx.proto, since a server has no need of the onnx package."""

    def node(operator: str, inputs: list[str], output: str) -> bytes:
        return _field(1, *(_field(1, name) for name in inputs), _field(2, output), _field(4, operator))

    def weights(name: str, array: Array) -> bytes:
        dims = (_field(1, size) for size in array.shape)
        return _field(5, *dims, _field(2, 1), _field(8, name), _field(9, array.astype("<f4").tobytes()))

    def port(number: int, name: str, dims: list[int]) -> bytes:
        shape = _field(2, _field(1, _field(2, "rows")), *(_field(1, _field(1, size)) for size in dims))
        return _field(number, _field(1, name), _field(2, _field(1, _field(1, 1), shape)))

    graph = (
        node("Conv", [INPUT, "filters"], "features"),
        node("Relu", ["features"], "positive"),
        node("Flatten", ["positive"], "flat"),
        node("MatMul", ["flat", "matrix"], OUTPUT),
        _field(2, "sample"),
        weights("filters", FILTERS),
        weights("matrix", MATRIX),
        port(11, INPUT, DIMS),
        port(12, OUTPUT, [CLASSES]),
    )
    ir_version, opset = _field(1, 8), _field(8, _field(1, ""), _field(2, 17))
    (path := folder / "model.onnx").write_bytes(ir_version + _field(7, *graph) + opset)
    return path


def _field(number: int, first: int | str | bytes, *more: bytes) -> bytes:
    if isinstance(first, int):
        return _varint(number << 3) + _varint(first)
    content = b"".join([first.encode() if isinstance(first, str) else first, *more])
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)

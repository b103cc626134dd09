"""Static INT8 quantization. The scales are fixed, so no answer depends on the other requests of its batch."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
from onnx import version_converter
from onnxruntime import quantization

from inferbus.samples.requests import Sample
from inferbus.system.errors import SetupError
from inferbus_workers.tools.optimize import graphs
from inferbus_workers.tools.optimize.layers import CONVOLUTIONS, PRODUCTS, smooth_and_rank

SHARES = (1, 0.9, 0.75, 0.5, 0.25)  # of the layers, in the order tried

_PER_CHANNEL_OPSET = 13
_ACTIVATIONS = ("Relu", "Clip")  # which a convolution's output scale absorbs
_FOR_CPU = {
    "activation_type": quantization.QuantType.QUInt8,
    # With all 8 bits, sums saturate on CPUs without VNNI, and the server's CPU may not be this one.
    "reduce_range": True,
    "extra_options": {"OpTypesToExcludeOutputQuantization": list(PRODUCTS)},
}
_FOR_TENSORRT = {  # it takes only symmetric scales, and quantizes biases and outputs itself
    "activation_type": quantization.QuantType.QInt8,
    "extra_options": {
        "ActivationSymmetric": True,
        "AddQDQPairToWeight": True,
        "DedicatedQDQPair": True,
        "QuantizeBias": False,
        "OpTypesToExcludeOutputQuantization": [*CONVOLUTIONS, *PRODUCTS],
    },
}


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, samples: Sequence[Sample]) -> None:
        self._feeds = map(graphs.feed_of, samples)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def candidates(
    model: onnx.ModelProto, samples: Sequence[Sample], for_tensorrt: bool, scratch: Path
) -> Iterator[tuple[onnx.ModelProto, str]]:
    """Each leaves more layers in FP32 than the last, and comes with a line that says how many."""
    model = onnx.load(folded := _fold(model, scratch))
    graphs.name_nodes(model)
    if not (ranked := smooth_and_rank(model, folded, samples)):
        raise SetupError("the model has no convolution or matrix product with constant FP32 weights to quantize")
    source, target = graphs.write(model, scratch / "smoothed.onnx"), scratch / "int8.onnx"
    for count in dict.fromkeys(math.ceil(share * len(ranked)) for share in SHARES):
        chosen = ranked[:count] + ([] if for_tensorrt else _activations_after(model, set(ranked[:count])))
        target.with_name(f"{target.name}.data").unlink(missing_ok=True)
        quantization.quantize_static(
            source,
            target,
            _Reader(samples),
            op_types_to_quantize=[*CONVOLUTIONS, *PRODUCTS, *_ACTIVATIONS],
            nodes_to_quantize=chosen,
            per_channel=True,
            use_external_data_format=graphs.size_of(source) > graphs.ONE_FILE_BYTES,
            **(_FOR_TENSORRT if for_tensorrt else _FOR_CPU),
        )
        yield onnx.load(target), f"{count} of {len(ranked)} layers are in INT8"


def _fold(model: onnx.ModelProto, scratch: Path) -> Path:
    """Turn constants into weights, and fold batch normalization into them. The basic level adds no special operator."""
    if any(opset.domain in ("", "ai.onnx") and opset.version < _PER_CHANNEL_OPSET for opset in model.opset_import):
        model = version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    source, options = graphs.write(model, scratch / "fp32.onnx"), graphs.quiet_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded := scratch / "folded.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "folded.data")
    # That fusion would wrap a transformer's products in reshapes.
    ort.InferenceSession(source, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"])
    return folded


def _activations_after(model: onnx.ModelProto, layers: set[str]) -> list[str]:
    outputs = {node.output[0] for node in model.graph.node if node.name in layers and node.op_type in CONVOLUTIONS}
    return [node.name for node in model.graph.node if node.op_type in _ACTIVATIONS and node.input[0] in outputs]

"""Reads, tidies, probes and writes ONNX files, and converts one to FP16."""

import itertools
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import external_data_helper
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from inferbus.samples.requests import Sample
from inferbus.system.errors import SetupError
from inferbus.system.host import usable_cores
from inferbus_workers.backends.base import Arrays
from inferbus_workers.backends.joining import decode_strings

ONE_FILE_BYTES = 1900 * 2**20  # protobuf stops at 2 GiB

_OPTIONAL_INPUTS_IR = 4  # before it, every weight had to be listed as an input too
_QUANTIZED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits"}


def size_of(path: Path) -> int:
    """With the files that hold its weights."""
    tensors = (
        tensor
        for graph in _graphs(onnx.load(path, "protobuf", load_external_data=False).graph)
        for tensor in graph.initializer
    )
    apart = filter(external_data_helper.uses_external_data, tensors)
    names = {external_data_helper.ExternalDataInfo(tensor).location for tensor in apart}
    return sum(each.stat().st_size for each in [path, *(path.parent / name for name in names)])


def read_original(path: Path, served_inputs: Collection[str]) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except onnx.checker.ValidationError as error:  # it takes no links, which download caches make
        raise SetupError(f"the onnx package refuses {path}: {error} Convert a plain copy of the model") from None
    graph, weights = model.graph, {tensor.name for tensor in model.graph.initializer}
    # A weight that is also an input counts as variable, and no converter would touch it.
    inputs = [value for value in graph.input if value.name not in weights or value.name in served_inputs]
    del graph.input[:]
    graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, _OPTIONAL_INPUTS_IR)
    return model


def require_float32(model: onnx.ModelProto, path: Path) -> None:
    graphs = list(_graphs(model.graph))
    if any(node.op_type in _QUANTIZED for graph in graphs for node in graph.node):
        raise SetupError(f"{path} is quantized already; name the folder of its FP32 version")
    if any(tensor.data_type == onnx.TensorProto.FLOAT16 for graph in graphs for tensor in graph.initializer):
        raise SetupError(f"{path} is in FP16 already; name the folder of its FP32 version")


def name_nodes(model: onnx.ModelProto) -> None:
    """The converters pick nodes by name, which a file need not give."""
    seen: set[str] = set()
    for node in model.graph.node:
        names = itertools.chain(
            [node.name] * bool(node.name), (f"{node.op_type}_{n}_" for n in itertools.count(len(seen)))
        )
        node.name = next(name for name in names if name not in seen)
        seen.add(node.name)


def write(model: onnx.ModelProto, path: Path) -> Path:
    """This may take the weights out of `model`."""
    data = path.with_name(f"{path.name}.data")
    data.unlink(missing_ok=True)  # it would be appended to
    weight_bytes = sum(tensor.ByteSize() for graph in _graphs(model.graph) for tensor in graph.initializer)
    onnx.save(model, path, "protobuf", save_as_external_data=weight_bytes > ONE_FILE_BYTES, location=data.name)
    return path


def to_fp16(model: onnx.ModelProto, scratch: Path) -> onnx.ModelProto:
    """Inputs and outputs stay FP32, so configs and clients need no change."""
    # By its path, since only then can the shapes of a model over 2 GiB be inferred.
    converted: onnx.ModelProto = convert_float_to_float16(str(write(model, scratch / "fp32.onnx")), keep_io_types=True)
    OnnxModel(converted).topological_sort()  # the casts were put last, which other runtimes refuse
    return converted


def watch(path: Path, names: Sequence[str], samples: Sequence[Sample]) -> Iterator[Arrays]:
    """Run a model on the CPU, and give these tensors from inside it. It must lie in a folder that can be written."""
    probed = onnx.load(path, "protobuf", load_external_data=False)
    shown = {value.name for value in probed.graph.output}
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in shown)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".onnx") as file:
        onnx.save(probed, file.name)
        session = ort.InferenceSession(file.name, quiet_options(), ["CPUExecutionProvider"])
    for sample in samples:
        yield dict(zip(names, session.run(list(names), feed_of(sample)), strict=True))


def first_overflow(path: Path, samples: Sequence[Sample]) -> str:
    """The first FP16 tensor that passes 65504, which the answers of a CPU hide, since it computes in FP32."""
    graph = onnx.load(path, "protobuf", load_external_data=False).graph
    halves = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    names = [name for node in graph.node if node.op_type != "Constant" for name in node.output if name in halves]
    for seen in watch(path, names, samples) if names else ():
        for name, array in seen.items():
            if np.isposinf(array).any():  # attention masks are meant to be hugely negative
                return name
    return ""


def feed_of(sample: Sample) -> Arrays:
    return {name: decode_strings(name, each) if each.dtype == object else each for name, each in sample.inputs.items()}


def quiet_options() -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3  # errors
    options.intra_op_num_threads = usable_cores()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in (*attribute.graphs, *[attribute.g] * attribute.HasField("g")):
                yield from _graphs(inner)

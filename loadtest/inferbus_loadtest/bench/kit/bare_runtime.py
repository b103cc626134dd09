"""Writes a feed-forward network for one backend, and times that backend's own runtime on it in a plain loop.

It runs as a process of its own, which has left the GPU by the time that the server starts. Its arguments: the backend,
the version's folder, and the `Network` as JSON. It prints the batches a second, from host memory to host memory.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from inferbus.protocol.arrays import Array

ROWS, WORDS = 32, 1000

Run = Callable[[], object]


class Network(msgspec.Struct):
    tokens: int
    width: int
    layers: int
    seconds: float
    on_gpu: bool

    def batch(self) -> Array:
        return np.random.default_rng(0).integers(WORDS, size=(ROWS, self.tokens))

    def weights(self) -> list[Array]:
        """A table of words, and then each layer's two matrices."""
        random = np.random.default_rng(0)
        shapes = [(self.width, 4 * self.width), (4 * self.width, self.width)] * self.layers
        matrices = [random.standard_normal(shape, np.float32) * np.float32((2 / shape[0]) ** 0.5) for shape in shapes]
        return [random.standard_normal((WORDS, self.width), np.float32), *matrices]

    def in_numpy(self, x: Array) -> Array:
        table, *matrices = self.weights()
        hidden = table[x]
        for matrix in matrices:
            hidden = np.maximum(hidden @ matrix, 0)
        return np.asarray(hidden.mean(1))


def _with_pytorch(network: Network, folder: Path) -> Run:
    import torch

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(map(torch.from_numpy, network.weights()))

        def forward(self, x: torch.Tensor) -> Any:
            table, *matrices = self.weights
            hidden = table[x]
            for matrix in matrices:
                hidden = torch.relu(hidden @ matrix)
            return hidden.mean(1)

    jit: Any = torch.jit
    device, x = "cuda" if network.on_gpu else "cpu", torch.from_numpy(network.batch())
    jit.save(jit.trace(Model(), x[:1, :2]), folder / "model.pt")
    module = jit.load(folder / "model.pt", device).eval()
    return torch.inference_mode()(lambda: module(x.to(device)).cpu())


def _as_onnx(network: Network, file: Path) -> str:
    from onnx import TensorProto, helper, numpy_helper

    weights = [numpy_helper.from_array(array, f"w{n}") for n, array in enumerate(network.weights())]
    nodes = [helper.make_node("Gather", ["w0", "X"], ["h0"])]
    for n in range(1, len(weights)):
        nodes.append(helper.make_node("MatMul", [f"h{n - 1}", f"w{n}"], [f"p{n}"]))
        nodes.append(helper.make_node("Relu", [f"p{n}"], [f"h{n}"]))
    nodes.append(helper.make_node("ReduceMean", [f"h{len(weights) - 1}"], ["Y"], axes=[1], keepdims=0))
    x = helper.make_tensor_value_info("X", TensorProto.INT64, ["n", network.tokens])
    y = helper.make_tensor_value_info("Y", TensorProto.FLOAT, ["n", network.width])
    graph = helper.make_graph(nodes, "network", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    file.write_bytes(model.SerializeToString())
    return str(file)


def _with_onnxruntime(network: Network, folder: Path) -> Run:
    import onnxruntime as ort

    if network.on_gpu:
        ort.preload_dlls()
    provider = "CUDAExecutionProvider" if network.on_gpu else "CPUExecutionProvider"
    session, x = ort.InferenceSession(_as_onnx(network, folder / "model.onnx"), providers=[provider]), network.batch()
    if session.get_providers()[0] != provider:
        sys.exit(f"this ONNX Runtime cannot start {provider}")
    return lambda: session.run(None, {"X": x})


def _with_tensorrt(network: Network, folder: Path) -> Run:
    import tensorrt as trt
    from cupy import cuda

    cuda.runtime.setDevice(0)  # TensorRT may crash if there is none
    builder, x = trt.Builder(logger := trt.Logger(trt.Logger.ERROR)), network.batch()
    graph = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    (parser := trt.OnnxParser(graph, logger)).parse_from_file(_as_onnx(network, folder / "model.onnx"))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("X", (1, network.tokens), x.shape, x.shape)
    config.add_optimization_profile(profile)
    (folder / "model.plan").write_bytes(plan := bytes(builder.build_serialized_network(graph, config)))
    (folder / "model.onnx").unlink()

    engine = (runtime := trt.Runtime(logger)).deserialize_cuda_engine(plan)
    (context := engine.create_execution_context()).set_input_shape("X", x.shape)
    y, stream = np.empty((ROWS, network.width), np.float32), cuda.Stream()
    on_gpu = {"X": cuda.Memory(x.nbytes), "Y": cuda.Memory(y.nbytes)}
    for name, memory in on_gpu.items():
        context.set_tensor_address(name, memory.ptr)

    def run(_alive: object = (logger, parser, runtime, engine)) -> None:
        cuda.runtime.memcpyAsync(on_gpu["X"].ptr, x.ctypes.data, x.nbytes, cuda.runtime.memcpyHostToDevice, stream.ptr)
        if not context.execute_async_v3(stream.ptr):
            sys.exit("TensorRT could not run the plan")
        cuda.runtime.memcpyAsync(y.ctypes.data, on_gpu["Y"].ptr, y.nbytes, cuda.runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()

    return run


RUNTIMES = {"pytorch": _with_pytorch, "onnxruntime": _with_onnxruntime, "tensorrt": _with_tensorrt}


def _batches_a_second(run: Run, seconds: float) -> float:
    count, began = 0, time.monotonic()
    while (elapsed := time.monotonic() - began) < seconds:
        run()
        count += 1
    return count / elapsed


def main() -> None:
    network = msgspec.json.decode(sys.argv[3], type=Network)
    run = RUNTIMES[sys.argv[1]](network, Path(sys.argv[2]))
    for _ in range(5):
        run()
    _batches_a_second(run, network.seconds / 5)
    print(_batches_a_second(run, network.seconds))


if __name__ == "__main__":
    main()

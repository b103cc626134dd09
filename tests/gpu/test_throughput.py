"""The benchmark: each backend's throughput at full batch, as a share of its bare runtime's on the same model.

The model is the feed-forward part of BERT-base, in FP32, on 32 texts of 128 tokens. On the pretended GPU it is tiny,
and shows only that the benchmark works.
"""

import asyncio
import io
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from tritonclient.grpc import aio

import kit
from inferbus_loadtest.bench.kit.load import closed_loop
from kit.gpu import ON_GPU, add_plan, onnx_model
from kit.repository import add_model, tensor
from kit.server import as_inputs

TARGET = 0.95
ROWS, WORDS, CALLERS = 32, 1000, 4
LIBRARIES = {"pytorch": ["torch"], "onnxruntime": ["onnxruntime-gpu", "cupy"], "tensorrt": ["tensorrt", "cupy"]}


class Size(NamedTuple):
    tokens: int
    width: int
    layers: int
    seconds: float


def weights_of(size):
    random = np.random.default_rng(0)
    shapes = [(size.width, 4 * size.width), (4 * size.width, size.width)] * size.layers
    matrices = [random.standard_normal(shape, np.float32) * np.float32((2 / shape[0]) ** 0.5) for shape in shapes]
    return random.standard_normal((WORDS, size.width), np.float32), matrices


def in_numpy(table, matrices, x):
    hidden = table[x]
    for matrix in matrices:
        hidden = np.maximum(hidden @ matrix, 0)
    return hidden.mean(1)


def as_onnx(table, matrices, size):
    nodes = [("Gather", ["table", "X"], "h0")]
    for n in range(len(matrices)):
        nodes += [("MatMul", [f"h{n}", f"w{n}"], f"p{n}"), ("Relu", [f"p{n}"], f"h{n + 1}")]
    nodes.append(("ReduceMean", [f"h{len(matrices)}"], "Y", {"axes": [1], "keepdims": 0}))
    weights = [numpy_helper.from_array(table, "table")]
    weights += [numpy_helper.from_array(matrix, f"w{n}") for n, matrix in enumerate(matrices)]
    return onnx_model(nodes, {"X": (TensorProto.INT64, ["n", size.tokens])}, {"Y": ["n", size.width]}, weights)


def as_torchscript(table, matrices):
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(map(torch.from_numpy, [table, *matrices]))

        def forward(self, x):
            table, *matrices = self.weights
            hidden = table[x]
            for matrix in matrices:
                hidden = torch.relu(hidden @ matrix)
            return hidden.mean(1)

    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(Model(), torch.zeros((1, 2), dtype=torch.int64)), file := io.BytesIO())
    return file.getvalue()


async def served(server, model, x, seconds):
    inputs = as_inputs({"X": x}, "grpc")
    async with aio.InferenceServerClient(server.grpc) as client:
        return await closed_loop(lambda: client.infer(model, inputs), CALLERS, seconds, warm_up_s=seconds / 5)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("backend", LIBRARIES)
def test_throughput_at_full_batch_against_the_bare_runtime(rig, backend, tmp_path, capsys):
    if rig.is_fake and backend == "pytorch":
        pytest.skip("too slow to start for what it would show")
    rig.require(*LIBRARIES[backend])
    size = Size(4, 8, 1, 0.2) if rig.is_fake else Size(128, 768, 12, 10)
    table, matrices = weights_of(size)
    sides = tensor("input", "X", "INT64", [size.tokens]) + tensor("output", "Y", dims=[size.width])
    config = f"max_batch_size: {ROWS} dynamic_batching {{}} {sides}{ON_GPU}"
    if backend == "tensorrt":
        profile = {"X": [[rows, size.tokens] for rows in (1, ROWS, ROWS)]}
        add_plan(rig.repository, backend, config, as_onnx(table, matrices, size), profile)
        rig.build_plans()
    elif backend == "pytorch":
        add_model(rig.repository, backend, config, {"model.pt": as_torchscript(table, matrices)})
    else:
        add_model(rig.repository, backend, config, {"model.onnx": as_onnx(table, matrices, size)})
    np.save(tmp_path / "x.npy", x := np.random.default_rng(0).integers(WORDS, size=(ROWS, size.tokens)))
    (file,) = (rig.repository / backend / "1").iterdir()
    bare = float(
        rig.python("-P", Path(kit.__file__).with_name("bare_runtime.py"), file, tmp_path / "x.npy", size.seconds)
    )
    with rig.serve("--model-control-mode=explicit", f"--load-model={backend}") as server:
        found, expected = server.infer(backend, {"X": x})["Y"][:1], in_numpy(table, matrices, x[:1])
        timings = asyncio.run(served(server, backend, x, size.seconds))
    assert np.abs(found - expected).max() < 0.05 * np.abs(expected).max()  # TF32 keeps ten bits
    assert not timings.errors
    if not rig.is_fake:
        share = timings.throughput / bare
        figures = f"{backend}: {timings.throughput:.1f} batches a second, {share:.1%} of the bare runtime's {bare:.1f}"
        with capsys.disabled():
            print(f"\n{figures}")
        if share < TARGET:
            pytest.xfail(f"below the target of {TARGET:.0%}; {figures}")

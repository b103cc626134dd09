import io
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from tritonclient.utils import InferenceServerException

from kit.gpu import FOURS, GRAPHS, ON_GPU, TOGETHER, logged, ran_batches
from kit.repository import BATCHED, X_TO_Y, add_model, tensor
from kit.server import floats

USUAL = ON_GPU + TOGETHER


class Scale(torch.nn.Module):
    """It works only if its weight and its input are on one device."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([3.0]))

    def forward(self, x):
        return x * self.weight + 1


class Where(torch.nn.Module):
    def forward(self, x):
        return torch.full_like(x, float(x.device.type == "cuda"))


class Nonzero(torch.nn.Module):
    def forward(self, x):
        return x.nonzero().flatten()


class Transpose(torch.nn.Module):
    def forward(self, x):
        return x.t()


class Label(torch.nn.Module):
    def forward(self, x: torch.Tensor, names: list[str]):
        return [names[int(x.argmax())]]


class Spend(torch.nn.Module):
    """Its input is how many GiB to allocate, or if negative an index out of range."""

    def forward(self, x):
        if bool(x.min() < 0):
            return x[x.long().flatten() * 1000]
        return x + torch.empty([int(x.sum()), 2**28], device=x.device).size(0) * 0


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return {"model.pt": file.getvalue()}


def exported(module):
    shapes = {"x": {0: torch.export.Dim("rows", max=8)}}
    torch.export.save(torch.export.export(module, (torch.ones(2, 2),), dynamic_shapes=shapes), file := io.BytesIO())
    return {"model.pt2": file.getvalue()}


@pytest.fixture(scope="module")
def server(rig):
    rig.require("torch")
    matrices = tensor("input", "X", "BF16", [-1, -1]) + tensor("output", "Y", "BF16", [-1, -1])
    labels = tensor("input", "x") + tensor("input", "names", "BYTES") + tensor("output", "Y", "BYTES")
    urgent = "optimization { priority: PRIORITY_MAX } instance_group { kind: KIND_GPU gpus: [0] count: 2 }"
    apart = USUAL if rig.is_fake else ON_GPU
    models = {
        "fours": (FOURS + X_TO_Y + urgent + TOGETHER, scripted(Scale())),
        "graphs": (BATCHED + GRAPHS + USUAL, scripted(Scale())),
        "where": (X_TO_Y + USUAL, scripted(Where())),
        "nonzero": (tensor("input", "X") + tensor("output", "Y", "INT64") + GRAPHS + apart, scripted(Nonzero())),
        "transpose": (matrices + USUAL, scripted(Transpose())),
        "label": (labels + USUAL, scripted(Label())),
    }
    if not rig.is_fake:  # a pretended GPU would add nothing to the tests of these on the CPU
        models["exported"] = (BATCHED + GRAPHS + ON_GPU, exported(Scale()))
        models["spend"] = (BATCHED + ON_GPU, scripted(Spend()))
    for name, (config, files) in models.items():
        add_model(rig.repository, name, config, files)
    with rig.serve() as running:
        yield running


@pytest.fixture
def real(rig):
    if rig.is_fake:
        pytest.skip("only a real GPU can show this")


def scales(server, model, shape):
    x = np.random.default_rng().integers(-99, 99, shape).astype(np.float32)
    return np.array_equal(server.infer(model, {"X": x})["Y"], 3 * x + 1)


def test_requests_run_together_on_two_instances_with_urgent_streams(server, threads):
    assert all(threads.map(lambda _: scales(server, "fours", (1, 2**16)), range(16)))
    assert ran_batches(server, "fours", 16) == 4
    assert logged(server, "a CUDA stream has the priority -", 3 + 2)  # for copies, and for the instances


def test_graphs_of_several_shapes_replay_with_new_values(server):
    assert all(scales(server, "graphs", shape) for shape in [(1, 2), (8, 100), (3, 3)] * 3)
    assert "'graphs': no CUDA graph" not in server.log
    assert logged(server, "'graphs' replays its CUDA graph", 6)


def test_a_model_that_cannot_be_captured_runs_without_graphs(server):
    for x in (floats(0, 5, 0, 7), floats(0, 0, 0, 0), floats(1, 1, 1, 0)):
        assert server.infer("nonzero", {"X": x})["Y"].tolist() == np.flatnonzero(x).tolist()
    assert server.log.count("'nonzero': no CUDA graph") == 1


def test_bfloat16_and_an_output_that_is_not_contiguous_come_back_right(server):
    x = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)
    assert server.infer("transpose", {"X": x})["Y"].tolist() == x.T.tolist()


def test_strings_stay_on_the_host_beside_tensors(server):
    inputs = {"x": floats(1, 9, 2), "names": np.array([b"a", b"b", b"c"], object)}
    assert server.infer("label", inputs)["Y"].tolist() == [b"b"]


def test_the_model_sees_its_inputs_on_the_gpu(rig, server):
    assert server.infer("where", {"X": floats(0)})["Y"].tolist() == [0 if rig.is_fake else 1]


def test_an_exported_program_is_moved_to_the_gpu(real, server):
    assert all(scales(server, "exported", shape) for shape in [(2, 2), (8, 2)] * 2)


def test_a_request_that_runs_out_of_memory_fails_alone(real, server):
    with pytest.raises(InferenceServerException, match="ran out of GPU memory"):
        server.infer("spend", {"X": floats([4096])})
    assert server.infer("spend", {"X": floats([1])})["Y"].tolist() == [[1]]


def test_the_process_is_replaced_after_a_request_has_broken_its_context(real, server):
    with pytest.raises(InferenceServerException, match="device-side assert"):
        server.infer("spend", {"X": floats([-1])})
    assert server.infer("spend", {"X": floats([1])})["Y"].tolist() == [[1]]

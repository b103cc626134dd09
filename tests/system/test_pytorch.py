import shutil
import warnings

import numpy as np
import pytest
import torch
from tritonclient.utils import InferenceServerException

from inferbus_workers.backends.pytorch.checks import Assumed, fitted
from kit.repository import add_model, tensor
from kit.server import floats, serving


class SumAndDifference(torch.nn.Module):
    def forward(self, left, right):
        return left + right, left - right


def config(inputs, outputs):
    ports = [tensor(side, name, dims=[2]) for side, names in (("input", inputs), ("output", outputs)) for name in names]
    return "max_batch_size: 8\n" + "".join(ports)


BY_INDEX = config(["INPUT__1", "INPUT__0"], ["OUTPUT__1", "OUTPUT__0"])
HAS_COMPILER = bool(shutil.which("g++"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("torch") / "models"
    batch, example = torch.export.Dim("batch", max=8), (torch.ones(2, 2), torch.zeros(2, 2))
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.trace(SumAndDifference(), example)
        scripted.save(add_model(repository, "scripted", BY_INDEX) / "1/model.pt")
        scripted.save(add_model(repository, "named", config(["right", "left"], ["sum", "difference"])) / "1/model.pt")
        exported = torch.export.export(SumAndDifference(), example, dynamic_shapes=({0: batch}, {0: batch}))
        torch.export.save(exported, add_model(repository, "exported") / "1/model.pt2")
        if HAS_COMPILER:
            path = add_model(repository, "compiled", BY_INDEX) / "1/model.pt2"
            torch._inductor.aoti_compile_and_package(exported, package_path=str(path))
            loose = BY_INDEX.replace("max_batch_size: 8", "").replace("[2]", "[-1, -1]")
            for name, text in {"loose": loose, "mistyped": BY_INDEX.replace("FP32", "INT32")}.items():
                shutil.copy(path, add_model(repository, name, text) / "1")
    torch.save({"weight": torch.ones(1)}, add_model(repository, "weights", BY_INDEX) / "1/model.pt")
    with serving("serve", repository, "--exit-on-error=false") as running:
        yield running


@pytest.mark.timeout(600)
@pytest.mark.parametrize("model", ["scripted", "exported", "compiled"])
def test_each_format_matches_tensors_by_their_index(server, model):
    if model == "compiled" and not HAS_COMPILER:
        pytest.skip("compiling a .pt2 needs g++")
    found = server.infer(model, {"INPUT__0": floats([5, 6]), "INPUT__1": floats([1, 2])})
    assert {name: array.tolist() for name, array in found.items()} == {"OUTPUT__0": [[6, 8]], "OUTPUT__1": [[4, 4]]}


@pytest.mark.skipif(not HAS_COMPILER, reason="compiling a .pt2 needs g++")
def test_a_compiled_model_is_given_only_what_it_was_compiled_for(server):
    def add(left, right):
        return server.infer("loose", {"INPUT__0": np.ones(left, np.float32), "INPUT__1": np.ones(right, np.float32)})

    assert add((1, 2), (1, 2))["OUTPUT__0"].tolist() == [[2, 2]]
    for left, right in (((2, 3), (2, 3)), ((9, 2), (9, 2)), ((4, 2), (2, 2))):
        with pytest.raises(InferenceServerException, match="has shape") as refusal:
            add(left, right)
        assert refusal.value.status() == "400"
    assert "is TYPE_FP32, but config.pbtxt says TYPE_INT32" in server.get("/v2/models/mistyped").json["error"]


def test_a_compiled_model_gets_the_layout_of_its_examples():
    image = torch.arange(24.0).reshape(1, 2, 3, 4)
    for strides in ({0: 24, 1: 1, 2: 8, 3: 2}, {1: 1, 3: 2}):
        (moved,) = fitted(["X"], [image], [Assumed(torch.float32, [(1, 8)] * 4, {}, strides)])
        assert moved.stride()[1:] == (1, 8, 2) and torch.equal(moved, image)


def test_inputs_may_have_the_names_of_the_arguments(server):
    assert server.infer("named", {"left": floats([5, 6]), "right": floats([1, 2])})["difference"].tolist() == [[4, 4]]


def test_bare_weights_are_told_how_to_become_a_model(server):
    assert "torch.export.save" in server.get("/v2/models/weights").json["error"]

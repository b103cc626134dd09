"""Nothing but a load changes a model's answers, whatever happens to its files."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from kit.fleet import Fleet
from kit.processes import eventually
from kit.repository import BATCHED, IN_PLACE, add_model, parameter
from kit.server import floats, json_request, serving

WIDTH = 2**16
READS_LATE = """
from pathlib import Path
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.folder = Path(args["model_repository"])
        self.unit = float((self.folder / "../../unit").read_text()) if "near" in args["model_name"] else 1

    def execute(self, requests):
        y = requests[0].inputs()[0].as_numpy() * float((self.folder / "1/factor").read_text()) * self.unit
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])]
"""
ON_DEMAND = parameter("inferbus.load", "on_demand") + parameter("inferbus.idle_unload_secs", 0.1)
CONFIGS = {"late": "", "crashing": "", "rolling": "", "near": "", "sleeping": ON_DEMAND, "in_place": IN_PLACE}


def add_reader(repository, name, config=""):
    return add_model(repository, name, f'backend: "python"\n{BATCHED}{config}', {"model.py": READS_LATE, "factor": "2"})


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("overwritten") / "models"
    for name, config in CONFIGS.items():
        add_reader(repository, name, config)
    (add_reader(repository, "failing") / "1/factor").write_text("two")
    (repository.parent / "unit").write_text("10")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [WIDTH]) for name in "XY")
    weights = numpy_helper.from_array(np.full(WIDTH, 2, np.float32), "W")
    graph = helper.make_graph([helper.make_node("Mul", ["X", "W"], ["Y"])], "graph", [x], [y], [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, add_model(repository, "mapped") / "1/model.onnx", save_as_external_data=True, location="weights")
    return repository


@pytest.fixture(scope="module")
def server(repository):
    flags = "--model-control-mode=explicit", "--load-model=*", f"--model-cache-dir={repository.parent / 'cache'}"
    with serving("serve", repository, *flags) as server:
        yield server
    assert not list(repository.parent.glob("cache/copies/*"))


def y_of(server, model):
    return server.infer(model, {"X": floats([1])})["Y"].item()


def test_onnx_weights_that_are_written_over_change_nothing_until_a_load(server, repository):
    def answers():
        return set(server.infer("mapped", {"X": np.ones(WIDTH, np.float32)})["Y"].tolist())

    copies = set(os.listdir(repository.parent / "cache/copies"))
    with (repository / "mapped/1/weights").open("r+b") as weights:
        weights.write(np.full(WIDTH, 3, np.float32).tobytes())
    assert answers() == {2}
    assert server.post("/v2/repository/models/mapped/load").status == 200
    assert answers() == {3}
    eventually(lambda: len(copies - set(os.listdir(repository.parent / "cache/copies"))) == 1)


@pytest.mark.parametrize(("model", "y"), [("late", 2), ("in_place", 3), ("near", 20)])
def test_a_file_that_is_read_late_is_the_one_that_was_loaded(server, repository, model, y):
    (repository / model / "1/factor").write_text("3")
    assert y_of(server, model) == y


def test_an_error_names_the_file_in_the_repository(server, repository):
    error = server.post("/v2/models/failing/infer", json_request(1)).json["error"]
    assert f"{repository}/failing/1/model.py:" in error and "copies" not in error


def test_an_instance_that_is_replaced_has_the_files_of_the_first(server, repository):
    (repository / "crashing/1/model.py").write_text("import absent")
    server.descendants("crashing_0")[0].kill()
    assert y_of(server, "crashing") == 2


def test_a_model_on_demand_wakes_with_the_same_files_each_time(server, repository):
    (repository / "sleeping/1/factor").write_text("3")
    assert y_of(server, "sleeping") == 2
    eventually(lambda: not server.descendants("sleeping_0"))
    assert y_of(server, "sleeping") == 2


def test_a_rollout_does_not_read_the_stable_version_again(server, repository):
    (repository / "rolling/1/factor").write_text("3")
    assert server.post("/v2/repository/models/rolling/rollout", {"action": "hold"}).status == 200
    assert y_of(server, "rolling") == 2


def test_a_worker_without_a_repository_wakes_with_the_files_that_it_was_told_of(tmp_path):
    folder = add_reader(tmp_path / "models", "m", ON_DEMAND + parameter("inferbus.labels", "a=b"))
    with (
        Fleet(tmp_path) as fleet,
        fleet.worker(f"--model-repository={folder.parent}") as owner,
        fleet.gateway() as gateway,
    ):
        owner.wait_for_log("the worker is ready")
        with fleet.worker("--labels=a=b") as bare:
            bare.wait_for_log("the worker is ready")
            (folder / "1/factor").write_text("3")
            eventually(lambda: gateway.get("/v2/models/m/ready").status == 200)
            assert "its files have changed" in gateway.post("/v2/models/m/infer", json_request(1)).json["error"]

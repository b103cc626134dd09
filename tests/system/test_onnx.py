import re

import numpy as np
import pytest
from onnx import TensorProto, helper

from kit.repository import add_model, parameter, tensor
from kit.server import floats, serving


def onnx_file(node, x=(TensorProto.FLOAT, ["batch", 2]), y=None):
    inputs, outputs = [helper.make_tensor_value_info("X", *x)], [helper.make_tensor_value_info("Y", *(y or x))]
    graph = helper.make_graph([node], "graph", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return {"model.onnx": model.SerializeToString()}


NEGATE, IDENTITY = (helper.make_node(name, ["X"], ["Y"]) for name in ("Neg", "Identity"))
WAITS_FOR_FOUR = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 600000000 }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("onnx") / "models"
    add_model(repository, "bare", None, onnx_file(NEGATE))
    add_model(repository, "fixed", None, onnx_file(NEGATE, (TensorProto.FLOAT, [3, 2])))
    add_model(repository, "fours", WAITS_FOR_FOUR, onnx_file(NEGATE))
    tuning = ("enable_mem_arena", "session.use_env_allocators", "inferbus.at_most_once", "gpu_mem_limit")
    add_model(repository, "tuned", "".join(parameter(key, 0) for key in tuning), onnx_file(NEGATE))
    add_model(repository, "strings", None, onnx_file(IDENTITY, (TensorProto.STRING, [2])))
    add_model(repository, "bfloat", None, onnx_file(IDENTITY, (TensorProto.BFLOAT16, [2])))
    add_model(repository, "mistyped", tensor("input", "X", "INT8", [-1, 2]), onnx_file(NEGATE))
    add_model(repository, "misshapen", "max_batch_size: 4 " + tensor("input", "X", dims=[5]), onnx_file(NEGATE))
    add_model(repository, "corrupt", None, {"model.onnx": b"not a model"})
    with serving("serve", repository, "--exit-on-error=false") as running:
        yield running


def test_a_model_without_a_config_is_described_by_its_file(server):
    bare, fixed = (server.get(f"/v2/models/{name}/config").json for name in ("bare", "fixed"))
    assert (bare["max_batch_size"], bare["input"][0]["dims"], "dynamic_batching" in bare) == (4, [2], True)
    assert (fixed["max_batch_size"], fixed["output"][0]["dims"]) == (0, [3, 2])
    assert server.infer("bare", {"X": floats([1, 2])})["Y"].tolist() == [[-1, -2]]


def test_a_batch_is_joined_and_split_again(server, threads):
    sent = [floats([1, 2]), floats([3, 4], [5, 6]), floats([7, 8])]
    found = threads.map(lambda x: server.infer("fours", {"X": x})["Y"].tolist(), sent)
    assert list(found) == [(-x).tolist() for x in sent]


def test_strings_and_bfloat16_pass_through(server):
    words = np.array(["é".encode(), b""], object)
    assert server.infer("strings", {"X": words})["Y"].tolist() == words.tolist()
    request = {"inputs": [{"name": "X", "datatype": "BF16", "shape": [2], "data": [1.5, -2]}]}
    assert server.post("/v2/models/bfloat/infer", request).json["outputs"][0]["data"] == [1.5, -2]


@pytest.mark.parametrize(
    ("model", "words"), [("mistyped", "is TYPE_FP32, but"), ("misshapen", "[-1, 2], but"), ("corrupt", "rotobuf")]
)
def test_a_model_that_cannot_load_names_its_file_and_the_cause(server, model, words):
    (reason,) = (row["reason"] for row in server.post("/v2/repository/index").json if row["name"] == model)
    assert f"{model}/1/model.onnx" in reason and words in reason


def test_a_parameter_that_is_not_read_gets_a_warning(server):
    assert re.findall(r"parameter (\S+) has no effect", server.log) == ["gpu_mem_limit"]

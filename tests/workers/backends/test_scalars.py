"""A config cannot say "no dimensions", so a model's scalar is often given as dims [1], with no reshape."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from inferbus.system.errors import InferError, LoadError
from inferbus_workers.backends.onnx.ranks import inputs_of_unknown_rank
from kit.backends import started
from kit.repository import tensor
from kit.server import floats

PICKS = tensor("input", "X", dims=[2, 2]) + tensor("input", "I", "INT64", [1])
PICKS += tensor("output", "row", dims=[2]) + tensor("output", "total", dims=[1])


def onnx_file(folder, nodes, x, index, outputs):
    inputs = [("X", TensorProto.FLOAT, x), ("I", TensorProto.INT64, index)]
    sides = inputs, [(name, TensorProto.FLOAT, shape) for name, shape in outputs.items()]
    graph = helper.make_graph(nodes, "graph", *([helper.make_tensor_value_info(*t) for t in side] for side in sides))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def picker(folder, index=()):
    nodes = [
        helper.make_node("Gather", ["X", "I"], ["row"]),
        helper.make_node("ReduceSum", ["X"], ["total"], keepdims=0),
    ]
    return onnx_file(folder, nodes, [2, 2], index, {"row": None if index is None else [2], "total": []})


def exported_picker(folder):
    class Picker(torch.nn.Module):
        def forward(self, x, i):
            return torch.embedding(x, i), x.sum()

    torch.export.save(torch.export.export(Picker(), (torch.ones(2, 2), torch.tensor(1))), folder / "model.pt2")
    return folder / "model.pt2"


def tensorflow_picker(folder):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x, i = tf.compat.v1.placeholder(tf.float32, [2, 2], "X"), tf.compat.v1.placeholder(tf.int64, [], "I")
        tf.identity(tf.gather(x, i), "row")
        tf.reduce_sum(x, name="total")
    (folder / "model.graphdef").write_bytes(graph.as_graph_def().SerializeToString())
    return folder / "model.graphdef"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("backend", "write"),
    [("onnxruntime", picker), ("openvino", picker), ("pytorch", exported_picker), ("tensorflow", tensorflow_picker)],
)
def test_one_value_goes_in_as_a_scalar_and_a_scalar_comes_out_as_one_value(tmp_path, backend, write):
    run = started(backend, write(tmp_path), PICKS)
    assert run({"X": floats([1, 2], [3, 4]), "I": np.array([1])}) == [{"row": [3, 4], "total": [10]}]


def test_an_onnx_input_of_unknown_rank_keeps_its_dimensions(tmp_path):
    run = started("onnxruntime", picker(tmp_path, index=None), PICKS)
    assert run({"X": floats([1, 2], [3, 4]), "I": np.array([1])})[0]["row"] == [[3, 4]]


@given(st.lists(st.none() | st.lists(st.integers(1, 300), max_size=2), max_size=4), st.integers(0, 20_000))
def test_ranks_are_read_past_any_weights(tmp_path_factory, shapes, weights):
    inputs = [helper.make_tensor_value_info(f"é{n}", TensorProto.FLOAT, shape) for n, shape in enumerate(shapes)]
    graph = helper.make_graph([], "graph", inputs, [], [numpy_helper.from_array(np.ones(weights), "W")])
    file = tmp_path_factory.getbasetemp() / "ranks.onnx"
    file.write_bytes(helper.make_model(graph, model_version=2**40).SerializeToString())
    assert inputs_of_unknown_rank(str(file)) == {f"é{n}" for n, shape in enumerate(shapes) if shape is None}


def test_a_scalar_cannot_be_given_several_values(tmp_path):
    with pytest.raises(LoadError, match=r"'I' has shape \[\]"):
        started("onnxruntime", picker(tmp_path), PICKS.replace("[1]", "[-1]", 1))


def test_in_a_batch_each_request_keeps_its_own_scalar(tmp_path):
    file = onnx_file(
        tmp_path, [helper.make_node("Gather", ["X", "I"], ["Y"], axis=1)], ["n", 2, 1], [], {"Y": ["n", 1]}
    )
    ports = tensor("input", "X", dims=[2, 1]) + tensor("input", "I", "INT64", [1]) + tensor("output", "Y", dims=[1])
    run = started("onnxruntime", file, f"max_batch_size: 4 {ports}")

    def request(*picks):
        return {"X": floats(*[[[5], [6]]] * len(picks)), "I": np.array(picks)[:, None]}

    assert run(request(1), request(1, 1)) == [{"Y": [[6]]}, {"Y": [[6], [6]]}]
    assert run(request(0), request(1, 1)) == [{"Y": [[5]]}, {"Y": [[6], [6]]}]
    with pytest.raises(InferError, match="differs between rows"):
        run(request(0, 1))

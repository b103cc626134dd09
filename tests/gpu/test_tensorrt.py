import numpy as np
import pytest
from onnx import TensorProto
from tritonclient.utils import InferenceServerException

from kit.gpu import FOURS, GRAPHS, ON_GPU, TOGETHER, add_plan, logged, onnx_model, ran_batches, reason_of
from kit.repository import add_model, tensor
from kit.server import floats

NEGATE = onnx_model([("Neg", ["X"], "Y")], {"X": ["n", "m"]}, {"Y": ["n", "m"]})
FIXED = onnx_model([("Neg", ["X"], "Y")], {"X": [3]}, {"Y": [3]})
NONZERO = onnx_model([("NonZero", ["X"], "Y")], {"X": ["n"]}, {"Y": (TensorProto.INT64, [1, "found"])})
EXPAND = onnx_model([("Expand", ["X", "S"], "Y")], {"X": ["n", 1], "S": (TensorProto.INT64, [2])}, {"Y": ["n", "m"]})
SHAPE = onnx_model([("Shape", ["X"], "Y")], {"X": ["n", "m"]}, {"Y": (TensorProto.INT64, [2])})
MEASURE = onnx_model(
    [("Expand", ["X", "S"], "Y"), ("Shape", ["X"], "Z")],
    {"X": ["n", 1], "S": (TensorProto.INT64, [2])},
    {"Y": ["n", "m"], "Z": (TensorProto.INT64, [2])},
)
NARROW, WIDE = {"X": [[1, 1], [4, 2], [8, 4]]}, {"X": [[1, 3], [1, 64], [2, 64]]}
EXPANSIONS = {"X": [[1, 1], [4, 1], [4, 1]], "S": [[1, 1], [4, 3], [4, 8]]}
USUAL = ON_GPU + TOGETHER


@pytest.fixture(scope="module")
def server(rig):
    rig.require("tensorrt", "cupy")
    repository = rig.repository
    add_plan(repository, "bare", None, NEGATE, NARROW)
    add_plan(repository, "fixed", USUAL, FIXED)
    add_plan(repository, "fours", FOURS + USUAL, NEGATE, NARROW)
    both = 'instance_group { kind: KIND_GPU gpus: [0] count: 2 profile: ["0", "1"] }'
    add_plan(repository, "profiles", both + TOGETHER, NEGATE, NARROW, WIDE)
    add_plan(repository, "graphs", GRAPHS + USUAL, NEGATE, NARROW)
    sides = tensor("input", "X") + tensor("output", "Y", "INT64", [1, -1])
    add_plan(repository, "nonzero", sides + GRAPHS + USUAL, NONZERO, {"X": [[1], [8], [4096]]})
    add_plan(repository, "expand", FOURS + USUAL, EXPAND, EXPANSIONS)
    shape_out = tensor("input", "X") + tensor("output", "Y", "INT64", [1], "is_shape_tensor: true")
    add_plan(repository, "shape", f"max_batch_size: 8 {shape_out}{USUAL}", SHAPE, NARROW)
    unbatched = tensor("input", "X", dims=[-1, 1]) + tensor("input", "S", "INT64", [2])
    add_plan(repository, "measure", unbatched + USUAL, MEASURE, EXPANSIONS)
    add_plan(repository, "too_many_rows", "max_batch_size: 9 " + USUAL, NEGATE, NARROW)
    add_plan(repository, "no_such_profile", both + TOGETHER, NEGATE, NARROW)
    add_plan(repository, "on_cpu", "instance_group { kind: KIND_CPU }", FIXED)
    add_model(repository, "garbled", USUAL, {"model.plan": "no plan"})
    each = "".join(f'cc_model_filenames {{ key: "{n // 10}.{n % 10}" value: "own.plan" }}' for n in range(70, 140))
    folder = add_plan(repository, "by_capability", f'platform: "tensorrt_plan" {each}{USUAL}', FIXED) / "1"
    elsewhere = 'platform: "tensorrt_plan" cc_model_filenames { key: "3.5" value: "old.plan" }'
    add_model(repository, "other_capability", elsewhere + USUAL, {"old.plan": "no plan"})
    rig.build_plans()
    (folder / "model.plan").rename(folder / "own.plan")
    (folder / "model.plan").write_text("no plan")
    with rig.serve() as running:
        yield running


def negates(server, model, shape):
    x = np.random.default_rng().random(shape, np.float32)
    return np.array_equal(server.infer(model, {"X": x})["Y"], -x)


def test_a_plan_without_a_config_batches_up_to_its_profiles_limit_on_the_gpu(server):
    config = server.get("/v2/models/bare/config").json
    assert (config["platform"], config["max_batch_size"], config["input"][0]["dims"]) == ("tensorrt_plan", 8, [-1])
    assert config["instance_group"][0]["kind"] == "KIND_GPU"
    assert all(negates(server, "bare", shape) for shape in [(1, 1), (8, 4), (2, 3)])


@pytest.mark.parametrize("model", ["fixed", "by_capability"])
def test_a_plan_of_fixed_shapes_runs_from_the_file_for_its_gpu(server, model):
    assert negates(server, model, (3,))


def test_requests_run_together_and_each_gets_its_own_rows(server, threads):
    assert all(threads.map(lambda _: negates(server, "fours", (1, 3)), range(16)))
    assert ran_batches(server, "fours", 16) == 4


def test_instances_run_side_by_side_each_batch_in_the_nearest_profile_that_allows_it(server, threads):
    assert all(threads.map(lambda shape: negates(server, "profiles", shape), [(8, 4), (2, 64), (8, 1)] * 8))
    assert negates(server, "profiles", (1, 3))
    assert logged(server, "TensorRT runs {'X': (2, 64)} in profile 1", 8)
    assert "TensorRT runs {'X': (1, 3)} in profile 1" not in server.log


def test_a_shape_outside_every_profile_is_refused_with_their_bounds(server):
    with pytest.raises(InferenceServerException, match=r"profile 1 takes 'X' from \[1, 3\] to \[2, 64\]") as refusal:
        negates(server, "profiles", (3, 64))
    assert refusal.value.status() == "400"


def test_graphs_of_several_shapes_replay_with_new_values(server):
    assert all(negates(server, "graphs", shape) for shape in [(1, 2), (8, 4), (3, 3)] * 3)
    assert "'graphs': no CUDA graph" not in server.log
    assert logged(server, "'graphs' replays its CUDA graph", 6)


def test_an_output_may_have_a_shape_that_depends_on_the_data_but_then_has_no_graph(server):
    for x in (floats(0, 5, 0, 7), floats(0, 0, 0, 0), np.ones(4096, np.float32), floats(1, 0, 0, 0)):
        assert server.infer("nonzero", {"X": x})["Y"].tolist() == [np.flatnonzero(x).tolist()]
    assert server.log.count("'nonzero': no CUDA graph") == 1


def test_a_shape_tensor_gets_the_batchs_size_and_only_equal_ones_run_together(server, threads):
    def expanded(value, shape):
        return server.infer("expand", {"X": floats([value]), "S": np.array(shape)})["Y"].tolist()

    answers = threads.map(expanded, [1, 2, 3, 4], [[2], [3], [1, 2], [2]])  # one gives its batch's size too
    assert list(answers) == [[[1, 1]], [[2, 2, 2]], [[3, 3]], [[4, 4]]]
    assert logged(server, "TensorRT runs {'X': (3, 1)} in profile 0", 1)


def test_an_output_that_is_a_shape_tensor_gives_each_row_the_shape_without_the_batch(server):
    assert server.infer("shape", {"X": np.ones((2, 3), np.float32)})["Y"].tolist() == [[3], [3]]


def test_an_output_shape_tensor_is_not_written_where_the_last_batch_had_it(server):
    for width in (1, 2, 3, 4):
        answer = server.infer("measure", {"X": floats([7]), "S": np.array([1, width])})
        assert (answer["Y"].tolist(), answer["Z"].tolist()) == ([[7] * width], [1, 1])
    assert "illegal memory access" not in server.log  # after which a new process would have answered


def test_a_shape_tensor_of_the_wrong_length_is_refused(server):
    with pytest.raises(InferenceServerException, match=r"expects \[1\], or one more value"):
        server.infer("expand", {"X": floats([1]), "S": np.array([1, 2, 3])})


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("too_many_rows", "take batches of up to 8, but max_batch_size is 9"),
        ("no_such_profile", "names the profiles ['1'], but the plan has ['0']"),
        ("on_cpu", "runs only on a GPU"),
        ("garbled", "cannot load this plan"),
        ("other_capability", "cc_model_filenames has ['3.5']"),
    ],
)
def test_a_plan_that_cannot_run_fails_to_load_and_says_why(server, model, words):
    assert words in reason_of(server, model)

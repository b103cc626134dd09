import ast
import json

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from tritonclient.utils import InferenceServerException

from kit.gpu import FOURS, GRAPHS, ON_GPU, TOGETHER, is_installed, logged, onnx_model, ran_batches, reason_of
from kit.repository import X_TO_Y, add_model, parameter, tensor
from kit.server import floats

ROWS = ["n", "m"]
BOTH = onnx_model([("Neg", ["X"], "Y"), ("Abs", ["X"], "Z")], {"X": ROWS}, {"Y": ROWS, "Z": ROWS})
PAIR = onnx_model([("Neg", ["X"], "Y")], {"X": [2]}, {"Y": [2]})
NONZERO = onnx_model([("NonZero", ["X"], "Y")], {"X": ["n"]}, {"Y": (TensorProto.INT64, [1, "found"])})
RESHAPE = onnx_model([("Reshape", ["X", "S"], "Y")], {"X": ["k"], "S": (TensorProto.INT64, [2])}, {"Y": ROWS})
USUAL = ON_GPU + TOGETHER


def identity(kind):
    return onnx_model([("Identity", ["X"], "Y")], {"X": (kind, ["n", 2])}, {"Y": (kind, ["n", 2])})


def accelerator(name, **options):
    entries = "".join(f'parameters {{ key: "{key}" value: "{value}" }}' for key, value in options.items())
    return f'optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ name: "{name}" {entries} }} }} }}'


@pytest.fixture(scope="module")
def server(rig):
    rig.require("onnxruntime-gpu", "cupy")
    tuned = (
        parameter("cudnn_conv_algo_search", 1) + parameter("gpu_mem_limit", 2**30) + accelerator("cuda", use_tf32="off")
    )
    in_tensorrt = accelerator("tensorrt", precision_mode="FP16", max_workspace_size_bytes=2**28, trt_sparsity_enable=0)
    models = {
        "fours": (FOURS + "instance_group { kind: KIND_GPU gpus: [0] count: 2 }" + TOGETHER, BOTH),
        "graphs": (GRAPHS + ON_GPU, BOTH),
        "tuned": (tuned + USUAL, BOTH),
        "tensorrt": (in_tensorrt + USUAL, PAIR),
        "loose": (X_TO_Y + USUAL, PAIR),
        "nonzero": (tensor("input", "X") + tensor("output", "Y", "INT64", [1, -1]) + GRAPHS + ON_GPU, NONZERO),
        "reshape": (tensor("output", "Y", dims=[-1, -1]) + GRAPHS + ON_GPU, RESHAPE),
        "strings": (USUAL, identity(TensorProto.STRING)),
        "bfloat16": (USUAL, identity(TensorProto.BFLOAT16)),
        "misspelt": (accelerator("tensorrt", precision="FP16") + USUAL, PAIR),
    }
    for name, (config, model) in models.items():
        add_model(rig.repository, name, config, {"model.onnx": model})
    with rig.serve(FAKE_TENSORRT_VERSION="10.16.1") as running:
        yield running


def is_right(server, model, shape, outputs=("Y", "Z")):
    x = np.random.default_rng().standard_normal(shape, np.float32)
    found, expected = server.infer(model, {"X": x}, outputs=outputs), {"Y": -x, "Z": abs(x)}
    return found.keys() == set(outputs) and all(np.array_equal(found[name], expected[name]) for name in outputs)


def options_with(rig, key):
    return next(json.loads(event.partition(" ")[2]) for event in rig.events("providers") if key in event)


def test_requests_run_together_on_two_instances_and_each_gets_the_outputs_it_asked_for(server, threads):
    assert all(threads.map(lambda outputs: is_right(server, "fours", (1, 2**16), outputs), [["Y"], ["Z", "Y"]] * 8))
    assert ran_batches(server, "fours", 16) == 4


def test_graphs_of_several_shapes_replay_with_new_values_from_any_lane(server, threads):
    assert all(threads.map(lambda shape: is_right(server, "graphs", shape), [(4, 2), (4, 100), (4, 3)] * 4))
    assert is_right(server, "graphs", (4, 2), ["Z"])
    assert "'graphs': no CUDA graph" not in server.log
    assert logged(server, "'graphs' replays its CUDA graph", 10)


def test_a_model_that_cannot_be_captured_runs_without_graphs(server):
    for x in (floats(0, 5, 0, 7), floats(0, 0, 0, 0), floats(1, 1, 1, 0)):
        assert server.infer("nonzero", {"X": x})["Y"].tolist() == [np.flatnonzero(x).tolist()]
    assert server.log.count("'nonzero': no CUDA graph") == 1


def test_a_model_that_reads_an_input_on_the_cpu_runs_without_graphs(server):
    for shape in ((2, 3), (3, 2), (6, 1)):
        assert server.infer("reshape", {"X": floats(*range(6)), "S": np.array(shape)})["Y"].shape == shape
    assert "['S'] are read on the CPU" in server.log


def test_tritons_settings_reach_the_cuda_provider(server):
    assert is_right(server, "tuned", (2, 3))
    expected = {"use_tf32": "0", "gpu_mem_limit": str(2**30), "cudnn_conv_algo_search": "HEURISTIC", "device_id": "0"}
    reported = ast.literal_eval(server.wait_for_log(r"'tuned' runs with ({.*})")[1])
    assert expected.items() <= reported.items()


def test_the_tensorrt_provider_comes_before_cuda(rig, server):
    if not (rig.is_fake or is_installed("tensorrt")) or "needs TensorRT 10" in reason_of(server, "tensorrt"):
        pytest.skip("needs TensorRT 10")
    assert server.infer("tensorrt", {"X": floats(1, 2)})["Y"].tolist() == [-1, -2]
    if rig.is_fake:
        (first, options), (second, _) = options_with(rig, "trt_")
        assert (first, second) == ("TensorrtExecutionProvider", "CUDAExecutionProvider")
        switches = {"trt_fp16_enable": "True", "trt_sparsity_enable": "False"}
        assert options == switches | {"trt_max_workspace_size": str(2**28), "device_id": "0"}


@pytest.mark.parametrize(
    ("model", "x"),
    [("strings", np.array([[b"a", "é".encode()]], object)), ("bfloat16", np.array([[1.5, -2]], ml_dtypes.bfloat16))],
)
def test_the_types_that_need_their_own_way_pass_unchanged(server, model, x):
    assert server.infer(model, {"X": x})["Y"].tolist() == x.tolist()


def test_a_shape_that_the_model_refuses_is_its_senders_mistake(server):
    with pytest.raises(InferenceServerException, match="refused the inputs") as refusal:
        server.infer("loose", {"X": floats(1, 2, 3)})
    assert refusal.value.status() == "400"


def test_an_unknown_setting_of_an_accelerator_fails_the_load(server):
    assert "has no parameter 'precision'" in reason_of(server, "misspelt")

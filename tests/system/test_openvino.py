import os

import numpy as np
import pytest
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from inferbus.protocol.arrays import DTYPES
from inferbus.system.errors import Code, InferError
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.openvino.runtime import ov
from inferbus_workers.backends.openvino.settings import compile_properties
from kit.backends import started
from kit.repository import add_model, parameter, tensor
from kit.server import floats, serving

ops = ov.opset13
WAITS_FOR_FOUR = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 600000000 }\n"


def named(node, *names):
    node.output(0).set_names(set(names))
    return node


def negation(shape):
    x = named(ops.parameter(shape, np.float32), "X")
    return ov.Model([named(ops.negative(x), "Y", "negated")], [x])


def difference():
    left, right = (named(ops.parameter([-1], np.float32), name) for name in ("left", "right"))
    return ov.Model([named(ops.subtract(left, right), "Y")], [left, right])


def mirror():
    inputs = [named(ops.parameter([2], kind), name) for name, kind in (("S", ov.Type.string), ("H", ov.Type.bf16))]
    return ov.Model([ops.result(each) for each in inputs], inputs)


def only_for_four_rows():
    x = named(ops.parameter([4, 2], np.float32), "X")
    return ov.Model([named(ops.add(x, ops.constant(np.ones((4, 2), np.float32))), "Y")], [x])


def onnx_negation():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 2]) for name in "XY")
    graph = helper.make_graph([helper.make_node("Neg", ["X"], ["Y"])], "graph", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("openvino")


@pytest.fixture(scope="module")
def server(folder):
    repository = folder / "models"
    tuned = parameter("NUM_STREAMS", "NUMA") + parameter("PERFORMANCE_HINT", "throughput")
    converted = tensor("input", "X", "INT32", [1, 2]) + tensor("output", "negated", "FP64", [1, 2])
    for name, (model, config) in {
        "bare": (negation([-1, 2]), None),
        "fours": (negation([1, 2]), WAITS_FOR_FOUR),
        "padded": (only_for_four_rows(), "max_batch_size: 4 " + parameter("ENABLE_BATCH_PADDING", "YES")),
        "reshaped": (negation([1, 2]), tensor("input", "X", dims=[1, -1]) + parameter("RESHAPE_IO_LAYERS", "yes")),
        "converted": (negation([1, 2]), converted + tuned + parameter("CPU_BIND_THREAD", "YES")),
        "pair": (difference(), "instance_group { count: 3 }" + tensor("input", "right", more="optional: true")),
        "mirror": (mirror(), None),
        "misshapen": (negation([1, 2]), tensor("input", "X", dims=[1, 5])),
        "rankless": (negation(ov.PartialShape.dynamic()), None),
        "uncontrolled": (negation([1, 2]), 'batch_input { target_name: "N" source_input: "X" data_type: TYPE_FP32 }'),
        "gpu": (negation([1, 2]), parameter("TARGET_DEVICE", "GPU")),
    }.items():
        ov.save_model(model, add_model(repository, name, config) / "1/model.xml", compress_to_fp16=False)
    as_onnx = 'backend: "openvino" default_model_filename: "model.onnx"'
    add_model(repository, "onnx", as_onnx, {"model.onnx": onnx_negation()})
    add_model(repository, "corrupt", None, {"model.xml": "not a model"})
    # This stands before the real package, so nothing is sent even if the test fails.
    (folder / "openvino_telemetry.py").write_text(f"open({str(folder / 'told')!r}, 'w').close()\nraise ImportError")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with serving("serve", repository, "--exit-on-error=false", PYTHONPATH=path) as running:
        yield running


@pytest.mark.parametrize("model", ["bare", "onnx"])
def test_a_model_without_tensors_in_its_config_is_described_by_its_file(server, model, protocol):
    config = server.get(f"/v2/models/{model}/config").json
    assert (config["backend"], config["max_batch_size"], config["input"][0]["dims"]) == ("openvino", 4, [2])
    (found,) = server.infer(model, {"X": floats([1.0001, 2])}, protocol).values()
    assert found.tolist() == floats([-1.0001, -2]).tolist()


def test_a_model_saved_for_one_row_takes_batches(server, threads):
    sent = [floats([1, 2]), floats([3, 4], [5, 6]), floats([7, 8])]
    found = threads.map(lambda x: server.infer("fours", {"X": x}).popitem()[1].tolist(), sent)
    assert list(found) == [(-x).tolist() for x in sent]


def test_a_model_that_needs_a_full_batch_is_padded(server):
    assert server.infer("padded", {"X": floats([1, 2], [3, 4])})["Y"].tolist() == [[2, 3], [4, 5]]


def test_a_model_can_be_reshaped_to_its_config(server):
    assert server.infer("reshaped", {"X": floats([1, 2, 3])}).popitem()[1].tolist() == [[-1, -2, -3]]


def test_a_config_may_use_other_number_types_and_any_name_of_a_tensor(server):
    found = server.infer("converted", {"X": np.array([[1, 2]], np.int32)})["negated"]
    assert (found.dtype, found.tolist()) == (np.float64, [[-1, -2]])


@pytest.mark.parametrize(
    ("own", "given", "taken", "misfit", "code"),
    [
        (np.int64, "INT64", "INT64", 2**40, Code.INVALID_ARGUMENT),  # the runtime computes in 32 bits
        (np.int32, "FP32", "INT32", 1.5, Code.INVALID_ARGUMENT),
        (np.int8, "INT32", "INT32", 300, Code.INVALID_ARGUMENT),
        (np.int32, "INT32", "INT8", 300, Code.INTERNAL),
        (np.float32, "FP32", "INT64", 0.25, Code.INTERNAL),
    ],
)
def test_a_number_that_a_conversion_would_change_is_refused(tmp_path, own, given, taken, misfit, code):
    x = named(ops.parameter([-1], own), "X")
    ov.save_model(ov.Model([named(ops.add(x, x), "Y")], [x]), file := tmp_path / "model.xml")
    run = started("openvino", file, tensor("input", "X", given) + tensor("output", "Y", taken))
    assert run({"X": np.array([7], DTYPES[given])}) == [{"Y": [14]}]
    with pytest.raises(InferError, match="would change") as refusal:
        run({"X": np.array([7, misfit], DTYPES[given])})
    assert refusal.value.code is code


def test_instances_answer_at_once_without_mixing_their_requests(server, threads):
    def subtracted(n):
        inputs = {"right": np.ones(5000, np.float32), "left": np.full(5000, n, np.float32)}
        return set(server.infer("pair", inputs)["Y"].tolist())

    assert list(threads.map(subtracted, range(64))) == [{n - 1} for n in range(64)]


@pytest.mark.parametrize(
    ("inputs", "words"),
    [({"left": floats(1, 2)}, "are missing"), ({"left": floats(1, 2), "right": floats(1, 2, 3)}, "refused")],
)
def test_inputs_that_the_model_cannot_take_are_the_callers_mistake(server, inputs, words):
    with pytest.raises(InferenceServerException, match=words) as refusal:
        server.infer("pair", inputs)
    assert refusal.value.status() == "400"


def test_strings_and_bfloat16_pass_through(server):
    words = {"name": "S", "datatype": "BYTES", "shape": [2], "data": ["é", ""]}
    halves = {"name": "H", "datatype": "BF16", "shape": [2], "data": [1.5, -2]}
    outputs = server.post("/v2/models/mirror/infer", {"inputs": [words, halves]}).json["outputs"]
    assert [each["data"] for each in outputs] == [["é", ""], [1.5, -2]]
    cut = server.post("/v2/models/mirror/infer", {"inputs": [words | {"data": ["a\0", ""]}, halves]})
    assert cut.status == 400 and "zero byte" in cut.json["error"]


def test_telemetry_is_never_imported(server, folder):
    assert server.get("/v2/models/bare/ready").status == 200
    assert not (folder / "told").exists()


def test_a_parameter_that_does_nothing_is_warned_of(server):
    assert "model 'converted': parameter CPU_BIND_THREAD has no effect" in server.log


@pytest.mark.parametrize(("lanes", "streams"), [(1, "1"), (2, "2"), (9, "4")])
def test_by_default_the_instances_divide_the_cores_unpinned_and_at_full_precision(lanes, streams):
    spec = ModelSpec("m", 1, "", "", {"parameters": {}}, "m_0", "CPU", lanes=lanes, cores=4, threads=1)
    assert compile_properties(spec) == {
        "INFERENCE_NUM_THREADS": 4,
        "NUM_STREAMS": streams,
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_PRECISION_HINT": "f32",
    }


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("misshapen", "misshapen/1/model.xml: input 'X' has shape [1, 2], but"),
        ("rankless", "rankless/1/model.xml: input 'X' has no known rank"),
        ("uncontrolled", "uncontrolled/1/model.xml: config.pbtxt adds the inputs ['N']"),
        ("corrupt", "corrupt/1/model.xml: OpenVINO cannot read it"),
        ("gpu", "TARGET_DEVICE is 'GPU'"),
    ],
)
def test_a_model_that_cannot_load_names_the_cause(server, model, words):
    (reason,) = (row["reason"] for row in server.post("/v2/repository/index").json if row["name"] == model)
    assert words in reason

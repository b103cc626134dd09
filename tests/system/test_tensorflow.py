import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from kit.backends import started
from kit.repository import add_model, parameter, tensor
from kit.server import floats, serving

pytestmark = pytest.mark.timeout(600)  # every model's process imports TensorFlow

WAITS_FOR_FOUR = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 600000000 }\n"


def pools(intra, inter):
    return parameter("TF_NUM_INTRA_THREADS", intra) + parameter("TF_NUM_INTER_THREADS", inter)


def save_model(tf, folder):
    module = tf.Module()
    module.scale = tf.Variable([2.0, 3.0])
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["cat"], [7]), -1)

    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="Left"), tf.TensorSpec([None, 2], name="Right")])
    def scale(left, right):
        return {"Scaled": tf.debugging.check_numerics(left, "not finite") * module.scale - right, "Same": left}

    @tf.function(input_signature=[tf.TensorSpec([2], tf.string, "words"), tf.TensorSpec([1], tf.bfloat16, "half")])
    def text(words, half):
        return {"ids": module.table.lookup(words), "joined": words[0] + words[1], "doubled": half + half}

    tf.saved_model.save(module, str(folder), {"serving_default": scale, "text": text})


def graphdef(tf):
    with tf.Graph().as_default() as graph:
        x, offset = (tf.compat.v1.placeholder(tf.float32, [None, 2], name) for name in ("X", "offset"))
        tf.compat.v1.placeholder(tf.int32, [None], "labels")
        with tf.device("/GPU:0"):
            tf.identity(x * tf.Variable(10.0) + offset, "Y")
        tf.split(x, 2, axis=1, name="halves")
        tf.compat.v1.global_variables_initializer()
    return graph.as_graph_def().SerializeToString()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    import tensorflow as tf  # here, so that collecting the other tests does not wait for it

    repository = tmp_path_factory.mktemp("tensorflow") / "models"
    save_model(tf, saved := add_model(repository, "bare") / "1/model.savedmodel")
    for name, config in {
        "text": parameter("TF_SIGNATURE_DEF", "text") + parameter("MAX_SESSION_SHARE_COUNT", 2) + pools(5, 3),
        "unsigned": 'platform: "tensorflow_savedmodel"' + parameter("TF_SIGNATURE_DEF", "predict"),
        "untagged": 'backend: "tensorflow"' + parameter("TF_GRAPH_TAG", "train"),
    }.items():
        shutil.copytree(saved, add_model(repository, name, config) / "1/model.savedmodel")
    files = {"model.graphdef": graphdef(tf), "init.json": '{"init_ops": ["init"]}'}
    outputs = 'output { name: "Y" } output { name: "halves:1" }' + parameter("TF_INIT_OPS_FILE", "init.json")
    add_model(repository, "graph", WAITS_FOR_FOUR + outputs + pools(2, 1), files)
    add_model(repository, "misnamed", tensor("output", "Z"), files)
    add_model(repository, "corrupt", tensor("output", "Y"), {"model.graphdef": b"not a model"})
    with serving("serve", repository, "--exit-on-error=false") as running:
        yield running


def test_a_savedmodel_without_a_config_is_described_by_its_signature(server, protocol):
    config = server.get("/v2/models/bare/config").json
    assert (config["platform"], config["max_batch_size"]) == ("tensorflow_savedmodel", 4)
    assert [(each["name"], each["dims"]) for each in config["input"]] == [("Left", [2]), ("Right", [2])]
    found = server.infer("bare", {"Right": floats([1, 1]), "Left": floats([1, 2])}, protocol)
    assert {name: array.tolist() for name, array in found.items()} == {"Same": [[1, 2]], "Scaled": [[1, 5]]}


def test_instances_answer_at_once_without_mixing_their_requests(server, threads):
    def scaled(n):
        return server.infer("bare", {"Left": floats([n, n]), "Right": floats([0, 0])})["Scaled"].tolist()

    assert list(threads.map(scaled, range(64))) == [[[2 * n, 3 * n]] for n in range(64)]


def test_an_input_that_the_graph_refuses_is_the_callers_mistake(server):
    with pytest.raises(InferenceServerException, match="not finite") as refusal:
        server.infer("bare", {"Left": floats([np.nan, 1]), "Right": floats([0, 0])})
    assert refusal.value.status() == "400" and ".py" not in refusal.value.message()
    assert "not finite" not in server.log  # the runtime's own warning would quote the input


def test_a_chosen_signature_takes_strings_and_bfloat16_and_finds_its_tables_filled(server):
    words = {"name": "words", "datatype": "BYTES", "shape": [2], "data": ["cat", "é\0"]}
    half = {"name": "half", "datatype": "BF16", "shape": [1], "data": [1.5]}
    outputs = server.post("/v2/models/text/infer", {"inputs": [words, half]}).json["outputs"]
    assert {each["name"]: each["data"] for each in outputs} == {"ids": [7, -1], "joined": ["caté\0"], "doubled": [3]}


def test_a_graphdef_is_initialised_batched_and_given_only_the_inputs_that_it_needs(server, threads):
    sent = [floats([1, 2]), floats([3, 4], [5, 6]), floats([7, 8])]
    found = list(threads.map(lambda x: server.infer("graph", {"X": x, "offset": -x}), sent))
    assert [each["Y"].tolist() for each in found] == [(9 * x).tolist() for x in sent]
    assert [each["halves:1"].tolist() for each in found] == [x[:, 1:].tolist() for x in sent]


@pytest.mark.parametrize("writes", [True, False])
def test_instances_share_a_session_only_if_the_model_writes_to_no_variable(tmp_path, writes):
    import tensorflow as tf

    module = tf.Module()
    module.total = tf.Variable([0.0])
    inner = tf.function(lambda x: module.total.assign_add(x) if writes else module.total + x)
    add = tf.function(lambda x: {"Y": inner(x)}, input_signature=[tf.TensorSpec([1], name="X")])
    tf.saved_model.save(module, str(tmp_path), add)
    with mock.patch("tensorflow.compat.v1.Session", wraps=tf.compat.v1.Session) as sessions:
        run = started("tensorflow", tmp_path, tensor("input", "X", dims=[1]) + tensor("output", "Y", dims=[1]), 2)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        turns = ((first, 1), (second, 10), (first, 1))
        found = [instance.submit(run, {"X": floats(x)}).result()[0]["Y"] for instance, x in turns]
    assert (found, sessions.call_count) == ([[1], [10], [1 + writes]], 1 + writes)


def test_the_thread_parameters_size_the_pools(server):
    def threads_of(instance):
        (process,) = server.descendants(instance)
        names = [path.read_text().strip() for path in Path(f"/proc/{process.pid}/task").glob("*/comm")]
        return names.count("tf_Compute"), names.count(process.name())

    # The intra-op threads have no name of their own, so only the difference tells how many they are.
    (many_inter, many_unnamed), (few_inter, few_unnamed) = threads_of("text_0"), threads_of("graph_0")
    assert (many_inter, few_inter, many_unnamed - few_unnamed) == (3, 1, 5 - 2)


def test_a_parameter_that_does_nothing_is_warned_of(server):
    assert "model 'text': parameter MAX_SESSION_SHARE_COUNT has no effect" in server.log


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("unsigned", "set TF_SIGNATURE_DEF to one of ['serving_default', 'text']"),
        ("untagged", "TF_GRAPH_TAG"),
        ("misnamed", "'Z' is in config.pbtxt, but not in the graph"),
        ("corrupt", "expected a binary GraphDef"),
    ],
)
def test_a_model_that_cannot_load_names_its_file_and_the_cause(server, model, words):
    (reason,) = (row["reason"] for row in server.post("/v2/repository/index").json if row["name"] == model)
    assert f"{model}/1/model." in reason and words in reason

"""Tensors and requests, through the stock client."""

import gzip
import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from inferbus.protocol.arrays import DTYPES
from kit.processes import eventually
from kit.repository import BATCHED, add_python, tensor
from kit.server import as_inputs, floats, json_request, serving

INFER = "/v2/models/echo/infer"


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    ports = [tensor("input", n, n, more="optional: true") + tensor("output", f"{n}_out", n) for n in DTYPES]
    add_python(repository, "types", "mirror", "".join(ports))
    add_python(repository, "echo", config=BATCHED + "dynamic_batching {}")
    add_python(repository, "versioned", config=BATCHED + "version_policy { all {} }", versions=(1, 3))
    waits_for_four = "dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 600000000 }"
    add_python(repository, "fours", config=BATCHED + waits_for_four)
    add_python(repository, "patient", config=BATCHED + "dynamic_batching { max_queue_delay_microseconds: 1000 }")
    add_python(repository, "pair", config=BATCHED + "instance_group { count: 2 }")
    labelled = tensor("input", "X") + tensor("output", "Y", more='label_filename: "labels.txt"')
    (add_python(repository, "labelled", config=labelled) / "labels.txt").write_text("cat\ndog\nfox\n")
    with serving(command, repository, "--max-request-bytes=4000000") as running:
        yield running


def extremes(datatype):
    dtype = DTYPES[datatype]
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.array({"BOOL": [True, False], "BYTES": [b"", "é\0".encode()]}.get(datatype, [-1.5, 1024]), dtype)


@pytest.mark.parametrize("protocol", ["http", "json", "grpc"])
@pytest.mark.parametrize("datatype", [name for name in DTYPES if name != "BF16"])
def test_every_datatype_comes_back_unchanged(server, protocol, datatype):
    sent = extremes(datatype)
    (found,) = server.infer("types", {datatype: sent}, protocol, [f"{datatype}_out"]).values()
    assert found.dtype == sent.dtype
    assert [value.encode() if isinstance(value, str) else value for value in found.tolist()] == sent.tolist()


def test_bfloat16_travels_as_bytes_and_as_json(server):
    entry, raw = {"name": "BF16", "datatype": "BF16", "shape": [2]}, extremes("BF16").tobytes()
    head = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": 4}}]}).encode()
    answer = server.post("/v2/models/types/infer", head + raw, {"Inference-Header-Content-Length": len(head)})
    assert answer.json["outputs"][0]["data"] == [-1.5, 1024]
    as_json = {"inputs": [entry | {"data": [-1.5, 1024]}], "parameters": {"binary_data_output": True}}
    assert server.post("/v2/models/types/infer", as_json).body.endswith(raw)


def test_small_and_empty_inputs_beside_a_large_one_arrive(server, protocol):
    sent = {"INT8": np.int8([1, 2, 3]), "FP64": np.arange(300_000.0), "INT32": np.int32([]), "UINT8": np.uint8([7])}
    found = server.infer("types", sent, protocol)
    for name, array in sent.items():
        np.testing.assert_array_equal(found[f"{name}_out"], array)


def test_the_highest_version_answers_unless_another_is_named(server, protocol):
    answers = [server.infer("versioned", {"X": floats([0])}, protocol, model_version=v)["Y"] for v in ("", "1", "3")]
    assert [answer.item() for answer in answers] == [2, 0, 2]
    with pytest.raises(InferenceServerException, match=r"no version 2.*\[1, 3\]"):
        server.infer("versioned", {"X": floats([0])}, protocol, model_version="2")


def test_a_response_names_its_request_model_and_version(server):
    answer = server.post(INFER, json_request(1, id='an "id"')).json
    assert (answer["id"], answer["model_name"], answer["model_version"]) == ('an "id"', "echo", "1")


def test_classification_gives_scores_places_and_labels(server, protocol):
    found = server.infer("labelled", {"X": np.float32([1, 3, 2, 4])}, protocol, ["Y"], classes=3)["Y"]
    assert found.tolist() == [b"4.000000:3", b"3.000000:1:dog", b"2.000000:2:fox"]


def test_a_body_may_be_compressed_chunked_or_raw(server):
    body = json.dumps(json_request(5)).encode()
    assert server.post(INFER, gzip.compress(body), {"Content-Encoding": "gzip"}).json["outputs"][0]["data"] == [5]
    assert server.post(INFER, iter([body[:9], body[9:]])).json["outputs"][0]["data"] == [5]
    raw = floats(1, 2).tobytes()
    assert server.post(INFER, raw, {"Inference-Header-Content-Length": 0}).body.endswith(raw)


def test_concurrent_callers_get_their_own_answers(server, protocol, threads):
    def call(number):
        return server.infer("echo", {"X": np.full((1, 1 + number % 3), number, np.float32)}, protocol)["Y"].tolist()

    assert list(threads.map(call, range(200))) == [[[number] * (1 + number % 3)] for number in range(200)]


def test_requests_wait_for_a_preferred_batch(server, threads):
    def call(_):
        return server.infer("fours", {"X": floats([0])}, parameters={"do": "count batch"})["Y"].item()

    assert list(threads.map(call, range(8))) == [4] * 8


def test_a_lone_request_leaves_after_the_delay(server):
    assert server.infer("patient", {"X": floats([0])}, parameters={"do": "count batch"})["Y"].item() == 1


def test_a_second_instance_answers_while_the_first_is_busy(server, threads, gate):
    held = threads.submit(server.infer, "pair", {"X": floats([1])}, parameters=gate.parameters)
    gate.wait_until("entered")
    assert server.infer("pair", {"X": floats([2])})["Y"].item() == 2
    gate.open()
    assert held.result()["Y"].item() == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "Z"}, ["'Z'", "['X']"]),
        ({"datatype": "INT32"}, ["'X'", "INT32", "FP32"]),
        ({"datatype": "FLOAT"}, ["'X'", "FLOAT", "FP32"]),
        ({"shape": [2]}, ["'X'", "[2]", "[-1, -1]"]),
        ({"shape": [1, 3]}, ["'X'", "2 values", "expects 3"]),
        ({"shape": [9, 1], "data": [0] * 9}, ["'X'", "batch of 9", "1 to 8"]),
        ({"shape": "wide"}, ["'X'", "shape"]),
        ({"parameters": {"binary_data_size": 8}}, ["'X'", "binary_data_size 8"]),
    ],
)
def test_a_bad_input_is_told_what_came_and_what_was_expected(server, change, words):
    answer = server.post(INFER, {"inputs": [json_request(1, 2)["inputs"][0] | change]})
    assert answer.status == 400
    assert [word for word in words if word not in answer.json["error"]] == []


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v2/models/absent/infer", json_request(1), 404),
        ("GET", "/elsewhere", None, 404),
        ("GET", INFER, None, 405),
        ("POST", INFER, b"{", 400),
        ("POST", INFER, b"[" * 100_000, 400),
        ("POST", INFER, json_request(1, outputs=[{"name": "absent"}]), 400),
        ("POST", INFER, bytes(4_000_001), 413),
    ],
    ids=range(7),
)
def test_a_mistaken_request_gets_a_fitting_status_and_a_reason(server, method, path, body, status):
    answer = server.send(method, path, body)
    assert (answer.status, bool(answer.json["error"])) == (status, True)


def test_a_body_is_limited_after_inflating(server):
    assert server.post(INFER, gzip.compress(bytes(50_000_000)), {"Content-Encoding": "gzip"}).status == 413


@pytest.mark.parametrize(
    ("order", "status", "words"),
    [
        ("refuse", 400, "told to refuse"),
        ("raise", 500, "model.py:"),
        ("mistype", 500, "datatype INT8"),
        ("exit", 500, "exited with status 3"),
    ],
)
def test_a_request_that_breaks_its_batch_fails_alone(server, threads, order, status, words):
    def call(number):
        return server.post("/v2/models/fours/infer", json_request(number, parameters={"do": "" if number else order}))

    guilty, *others = threads.map(call, range(4))
    assert (guilty.status, words in guilty.json["error"]) == (status, True)
    assert [answer.json["outputs"][0]["data"] for answer in others] == [[1], [2], [3]]
    eventually(lambda: server.get("/v2/health/ready").status == 200)


def test_a_model_sees_that_its_caller_has_left(server, gate):
    with server.client("grpc") as client:
        call = client.async_infer(
            "echo", as_inputs({"X": floats([1])}, "grpc"), lambda **_: None, parameters=gate.parameters
        )
        gate.wait_until("entered")
        call.cancel()
        gate.wait_until("cancelled")

"""Requests and responses that are too much work for one turn of the event loop, and the memory that requests hold."""

import base64
import contextlib
import gzip
import json
import os
import socket
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from kit.processes import PATIENCE_S, eventually
from kit.repository import BATCHED, DECOUPLED, add_python, tensor
from kit.server import floats, json_request, serving

INFER = "/v2/models/{}/infer".format
X = np.arange(100_000, dtype=np.float32).reshape(1, -1)
VALUES = X[0].tolist()
WORDS = [f"é{number}" for number in range(50_000)]
TENSOR_MEMORY = 2**27


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("large") / "models"
    for name in ("echo", "other", "third"):
        add_python(repository, name)
    add_python(repository, "torrent", "torrent", BATCHED + DECOUPLED)
    add_python(repository, "text", "mirror", tensor("input", "S", "BYTES") + tensor("output", "S_out", "BYTES"))
    flags = f"--tensor-memory-bytes={TENSOR_MEMORY}", "--model-control-mode=explicit", "--load-model=*"
    with serving("serve", repository, *flags, f"--max-queued-bytes={TENSOR_MEMORY}") as running:
        yield running
    assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def converter(server):
    assert server.post(INFER("echo"), json_request(*VALUES)).status == 200
    return min(server.descendants("inferbus.transfer.offload"), key=lambda process: process.create_time())


def message_of(x, raw=True, model="echo", **fields):
    message = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[x.tobytes()] * raw, **fields)
    message.inputs.add(name="X", datatype="FP32", shape=x.shape).contents.fp32_contents.extend([] if raw else x[0])
    return message


def values_in(response):
    return np.frombuffer(response.raw_output_contents[0], np.float32).tolist()


def first_output(answer):
    return answer.json["outputs"][0]["data"]


def not_a_number(server, _):
    answer = server.post(INFER("echo"), json_request(*VALUES, float("nan")))
    np.testing.assert_array_equal(first_output(answer), [*VALUES, np.nan])


def nested(server, _):
    body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": X.shape, "data": [VALUES]}]}
    assert first_output(server.post(INFER("echo"), body)) == VALUES


def strings(server, _):
    body = {"inputs": [{"name": "S", "datatype": "BYTES", "shape": [len(WORDS)], "data": WORDS}]}
    assert first_output(server.post(INFER("text"), body)) == WORDS


def raw_string(server, _):
    answer = server.post(INFER("text"), b"a" * 300_000, {"Inference-Header-Content-Length": "0"})
    assert answer.body.endswith((300_000).to_bytes(4, "little") + b"a" * 300_000)


def long_parameter(server, _):
    assert first_output(server.post(INFER("echo"), json_request(1, parameters={"note": "x" * 300_000}))) == [1]


def compressed_json(server, _):
    body = gzip.compress(json.dumps(json_request(7)).encode().ljust(300_000))
    assert first_output(server.post(INFER("echo"), body, {"Content-Encoding": "gzip"})) == [7]


def chunked_json(server, _):
    assert first_output(server.post(INFER("echo"), iter([json.dumps(json_request(7)).encode(), b" " * 300_000]))) == [7]


def json_output(server, _):
    text = json.dumps({"inputs": [{"name": "X", "datatype": "FP32", "shape": X.shape, "parameters": SIZE}]}).encode()
    answer = server.post(INFER("echo"), text + X.tobytes(), {"Inference-Header-Content-Length": len(text)})
    assert first_output(answer) == VALUES


def classes(server, _):
    answer = server.infer("echo", {"X": np.hstack([X, X + 0.5])}, "grpc", ["Y"], classes=2)
    assert answer["Y"].tolist() == [[b"99999.500000:199999", b"99999.000000:99999"]]


def generate(server, _):
    assert server.post("/v2/models/echo/generate", {"X": VALUES}).json["Y"] == VALUES


def events(server, _):
    body = server.post("/v2/models/torrent/generate_stream", {"X": [0] * 40_000, "count": 5}).body
    assert [json.loads(event)["Y"] for event in body.split(b"data: ")[1:]] == [[n] * 40_000 for n in range(5)]


def typed_contents(_, stub):
    assert values_in(stub.ModelInfer(message_of(X, raw=False), compression=grpc.Compression.Gzip)) == VALUES


def files_over_http(server, _):
    parameters = {"file:1/weights": base64.b64encode(bytes(300_000)).decode()}
    assert "needs a config" in server.post("/v2/repository/models/new/load", {"parameters": parameters}).json["error"]


def files_over_grpc(_, stub):
    asked = service_pb2.RepositoryModelLoadRequest(model_name="new")
    asked.parameters["file:1/weights"].bytes_param = bytes(300_000)
    with pytest.raises(grpc.RpcError, match="needs a config"):
        stub.RepositoryModelLoad(asked)


SIZE = {"binary_data_size": X.nbytes}
KINDS = [not_a_number, nested, strings, raw_string, long_parameter, compressed_json, chunked_json, json_output]
KINDS += [classes, generate, events, typed_contents, files_over_http, files_over_grpc]


@pytest.mark.parametrize("kind", KINDS)
def test_others_are_answered_while_a_large_request_is_converted(server, stub, threads, kind):
    (process := converter(server)).suspend()
    try:
        large = threads.submit(kind, server, stub)
        for number in range(40):
            assert first_output(server.post(INFER("other"), json_request(number))) == [number]
        assert not large.done()
    finally:
        process.resume()
    large.result()


def test_a_converter_that_dies_is_replaced(server):
    (process := converter(server)).kill()
    eventually(lambda: process.status() == "zombie")
    assert converter(server).pid != process.pid


def test_a_stream_keeps_its_order_around_large_and_bad_messages(stub):
    huge, bad = np.tile(X, 12), message_of(X, raw=False, id="bad")
    bad.inputs[0].shape[1] += 1
    sent = [message_of(X, raw=False), message_of(floats([1])), bad, message_of(huge), message_of(floats([2]))]
    got = [
        each.infer_response.id if each.error_message else values_in(each.infer_response)
        for each in stub.ModelStreamInfer(iter(sent))
    ]
    assert got == [VALUES, [1], "bad", huge[0].tolist(), [2]]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_binary_tensors_of_many_steps_come_back_whole(server, protocol, compression):
    x = np.tile(X, 12)
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    options = options if protocol == "http" else {"compression_algorithm": compression}
    np.testing.assert_array_equal(server.infer("echo", {"X": x}, protocol, **options)["Y"], x)


def test_a_large_region_is_read_and_written_in_steps(server):
    x, memory = np.tile(X, 50), Path(f"/dev/shm/inferbus-large-{os.getpid()}")
    np.hstack([x, 0 * x]).tofile(memory)
    try:
        server.post("/v2/systemsharedmemory/region/r/register", {"key": memory.name, "byte_size": 2 * x.nbytes})
        place = {"shared_memory_region": "r", "shared_memory_byte_size": x.nbytes}
        inputs = [{"name": "X", "datatype": "FP32", "shape": x.shape, "parameters": place}]
        outputs = [{"name": "Y", "parameters": place | {"shared_memory_offset": x.nbytes}}]
        assert server.post(INFER("echo"), {"inputs": inputs, "outputs": outputs}).status == 200
        np.testing.assert_array_equal(np.fromfile(memory, np.float32)[x.size :], x[0])
    finally:
        memory.unlink()


def test_text_and_settings_past_their_limits_are_refused(server, stub):
    answer = server.post(INFER("echo"), json_request(1, id="x" * 2**23))
    assert answer.status == 400 and "BYTES input" in answer.json["error"]
    assert server.post("/v2/logging", b" " * 300_000).status == 413
    with pytest.raises(grpc.RpcError, match="262144"):
        stub.ModelMetadata(service_pb2.ModelMetadataRequest(name="x" * 300_000))


def test_floods_of_several_models_share_one_budget_and_leave_room(server, stub, threads, gate):
    parameters = {"gate": {"string_param": gate.parameters["gate"]}}
    floods = [message_of(X[:, :30_000], model=model, parameters=parameters) for model in ("echo", "other")]
    calls = [stub.ModelInfer.future(message) for message in floods for _ in range(600)]
    eventually(calls[-1].done)
    assert "--max-total-queued-bytes" in calls[-1].details()
    np.testing.assert_array_equal(server.infer("third", {"X": X})["Y"], X)
    for call in calls:
        call.cancel()


def test_bodies_that_are_still_arriving_count_until_their_clients_leave(server):
    head = f"POST {INFER('echo')} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{2**30:x}\r\n".encode()
    host, port = server.http.split(":")
    large = {"X": np.tile(X, 50)}
    with socket.create_connection((host, int(port)), PATIENCE_S) as unfinished:
        unfinished.sendall(head + bytes(TENSOR_MEMORY - 2**23))
        with pytest.raises(Exception, match="on their way here"):
            server.infer("echo", large, "grpc")
        assert first_output(server.post(INFER("echo"), json_request(1))) == [1]

    def is_taken():
        with contextlib.suppress(Exception):
            return server.infer("echo", large)["Y"].size

    eventually(is_taken)

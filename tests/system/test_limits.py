"""Full queues, hung models, slow readers and slow senders."""

import gzip
import http.client
import json
import select
import socket

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from kit.processes import PATIENCE_S, eventually
from kit.repository import BATCHED, DECOUPLED, add_ensemble, add_python, parameter, step
from kit.server import floats, json_request, serving

INFER = "/v2/models/{}/infer".format
PIECE = np.zeros((1, 16384), np.float32)  # 64 kB
PIECES = 2000  # far more than every buffer on the way holds


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    add_python(repository, "echo")
    add_python(repository, "other")
    add_python(repository, "hangs", config=BATCHED + parameter("inferbus.hang_timeout_secs", 1))
    add_python(repository, "once", config=BATCHED + parameter("inferbus.at_most_once", "True"))
    add_python(repository, "torrent", "torrent", BATCHED + DECOUPLED)
    add_python(repository, "delegate", "delegate", "")
    add_ensemble(repository, "piped", step("torrent", {"X": "X"}, {"Y": "t"}), step("other", {"X": "t"}, {"Y": "Y"}))
    limits = "max-queued-requests=3", "max-queued-bytes=1000000", "max-tensors=2", "max-nesting=3"
    with serving(command, repository, "--max-inflated-bytes=5000", *(f"--{limit}" for limit in limits)) as running:
        yield running


@pytest.fixture
def pour(server, tmp_path):
    """Starts a stream that is read only when the test says so. Gives its responses, and what the model has sent."""
    # Without the probe, gRPC keeps its window small.
    with grpc.insecure_channel(server.grpc, [("grpc.http2.bdp_probe", 0)]) as channel:

        def start(model, **orders):
            request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[PIECE.tobytes()])
            request.inputs.add(name="X", datatype="FP32", shape=PIECE.shape)
            request.parameters["tally"].string_param = str(tally := tmp_path / "tally")
            for key, value in ({"count": PIECES} | orders).items():
                request.parameters[key].int64_param = value
            responses = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))
            eventually(lambda: tally.exists() and len(tally.read_text()) > 30)
            return responses, tally.read_text

        yield start


def first_values(responses):
    return [np.frombuffer(each.infer_response.raw_output_contents[0], np.float32)[0] for each in responses]


def short_stream(server):
    with server.stream() as stream:
        stream.send("torrent", floats([5]), parameters={"count": 2})
        return stream.finish()


def test_a_full_queue_refuses_at_once_and_leaves_other_models_alone(server, threads, gate):
    calls = [threads.submit(server.post, INFER("echo"), json_request(1, parameters=gate.parameters)) for _ in range(4)]
    refused = eventually(lambda: [call.result() for call in calls if call.done()])[0]
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    assert "--max-queued-requests" in refused.json["error"]
    assert server.post(INFER("other"), json_request(1)).status == 200
    gate.open()
    assert sorted(call.result().status for call in calls) == [200, 200, 200, 503]


def test_a_queue_is_bounded_in_bytes_but_takes_any_one_request(server, threads, gate):
    held = threads.submit(server.infer, "echo", {"X": np.ones((1, 300_000), np.float32)}, parameters=gate.parameters)
    gate.wait_until("entered")
    assert "--max-queued-bytes" in server.post(INFER("echo"), json_request(1)).json["error"]
    gate.open()
    assert held.result()["Y"].sum() == 300_000


@pytest.mark.parametrize("field", ["id", "parameters", "outputs"])
def test_text_counts_towards_a_queues_bytes(server, threads, gate, field):
    held = threads.submit(server.post, INFER("echo"), json_request(1, parameters=gate.parameters))
    gate.wait_until("entered")
    text = "x" * 1_000_001
    value = {"id": text, "parameters": {"prompt": text}, "outputs": [{"name": text}]}[field]
    refused = threads.submit(server.post, INFER("echo"), json_request(1, **{field: value}))
    assert "--max-queued-bytes" in refused.result(10).json["error"]
    gate.open()
    assert held.result().status == 200


@pytest.mark.parametrize(
    ("body", "headers", "flag"),
    [
        ({"inputs": json_request(1)["inputs"] * 3}, {}, "--max-tensors"),
        ({"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [[[[1]]]]}]}, {}, "--max-nesting"),
        ({"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1, 1, 1], "data": [1]}]}, {}, "--max-nesting"),
        (gzip.compress(b" " * 5001), {"Content-Encoding": "gzip"}, "--max-inflated-bytes"),
    ],
)
def test_a_request_past_a_limit_is_told_the_flag(server, body, headers, flag):
    answer = server.post(INFER("echo"), body, headers)
    assert answer.status in (400, 413) and flag in answer.json["error"]


def test_a_hung_instance_is_replaced_and_only_the_request_that_hangs_it_fails(server, threads, gate):
    guilty = threads.submit(server.post, INFER("hangs"), json_request(1, parameters=gate.parameters))
    gate.wait_until("entered")
    assert server.infer("hangs", {"X": floats([2])})["Y"].item() == 2
    assert guilty.result().status == 500 and "hung" in guilty.result().json["error"]


@pytest.mark.parametrize(("model", "status"), [("echo", 200), ("once", 500)])
def test_a_request_is_run_again_after_a_crash_unless_its_model_opts_out(server, threads, gate, model, status):
    call = threads.submit(server.post, INFER(model), json_request(1, parameters=gate.parameters))
    gate.wait_until("entered")
    (instance,) = server.descendants(f"{model}_0")
    instance.kill()
    gate.open()
    assert call.result().status == status


@pytest.mark.parametrize("model", ["torrent", "piped"])
def test_a_slow_reader_holds_back_its_own_stream_and_no_other(server, pour, model):
    responses, sent = pour(model)
    for _ in range(20):
        assert short_stream(server) == [5, 6]
    assert len(sent()) < PIECES / 4
    assert first_values(responses) == list(range(PIECES))


def test_a_model_that_waits_for_its_reader_hears_when_it_leaves(pour):
    responses, sent = pour("torrent")
    responses.cancel()
    eventually(lambda: sent().endswith("!"))


def test_a_stream_that_holds_its_instance_for_an_absent_reader_is_ended_once_others_wait(server, pour):
    responses, sent = pour("torrent", inline=1)
    assert short_stream(server) == [5, 6]
    *answered, last = responses
    assert first_values(answered) == list(range(len(answered)))
    assert "read faster" in last.error_message and sent().endswith("!")


def test_events_wait_for_a_slow_http_reader(server, tmp_path):
    connection, tally = http.client.HTTPConnection(server.http, timeout=PATIENCE_S), tmp_path / "tally"
    body = {"X": [0.123456] * 4096, "count": PIECES, "tally": str(tally)}
    connection.request("POST", "/v2/models/torrent/generate_stream", json.dumps(body))
    response = connection.getresponse()
    for _ in range(20):
        assert short_stream(server) == [5, 6]
    assert len(tally.read_text()) < PIECES / 2
    assert response.read().count(b"data: ") == PIECES


def test_a_model_reads_a_long_stream_of_another(server):
    orders = {"target": "torrent", "how": "stream", "count": 100}
    assert server.infer("delegate", {"X": PIECE}, parameters=orders)["Y"].shape == (1, 100 * PIECE.size)


@pytest.mark.parametrize(
    "begun", [b"POST /v2 HT", b"POST /v2/models/echo/infer HTTP/1.1\r\nContent-Length: 900000\r\n\r\n{"]
)
def test_a_client_that_stalls_is_told_so_and_reserves_no_memory_meanwhile(repository, begun):
    add_python(repository, "echo")
    with serving("serve", repository, "--client-timeout-secs=1", "--tensor-memory-bytes=1500000") as server:
        host, port = server.http.split(":")
        with socket.create_connection((host, int(port)), PATIENCE_S) as stalled:
            stalled.sendall(begun)
            assert server.infer("echo", {"X": np.ones((1, 160_000), np.float32)})["Y"].sum() == 160_000
            answer = stalled.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 408") and b"--client-timeout-secs" in answer


def test_a_client_that_pipelines_is_read_no_faster_than_it_is_answered(server):
    request, answered, lead = b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n", 0, 0
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port)), PATIENCE_S) as client:
        client.setblocking(False)
        sent, unsent = 0, b""
        while answered < 3000:
            readable, writable, _ = select.select([client], [client], [], PATIENCE_S)
            assert readable or writable
            if writable:
                count = client.send(unsent := unsent or request * 5000)
                sent, unsent = sent + count, unsent[count:]
            if readable:
                answered += client.recv(2**20).count(b"HTTP/1.1 200")
            lead = max(lead, sent - answered * len(request))
    assert lead < 48 * 2**20  # what the kernel's buffers can hold

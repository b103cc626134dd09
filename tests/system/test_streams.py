"""gRPC streams, decoupled models, and the generate endpoints."""

import http.client
import json
import socket

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from kit.processes import eventually
from kit.repository import BATCHED, DECOUPLED, add_ensemble, add_python, parameter, step
from kit.server import floats, json_request, serving

GENERATE, GENERATE_STREAM = "/v2/models/streamer/generate", "/v2/models/streamer/generate_stream"


def chain(*models):
    names = ["X", *(f"after {index}" for index in range(len(models) - 1)), "Y"]
    return [step(model, {"X": names[index]}, {"Y": names[index + 1]}) for index, model in enumerate(models)]


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    add_python(repository, "streamer", "streamer", BATCHED + DECOUPLED)
    add_python(repository, "long", "streamer", BATCHED + DECOUPLED)
    add_python(repository, "double", config=BATCHED + parameter("factor", 2) + "instance_group { count: 2 }")
    add_ensemble(repository, "piped", *chain("double", "streamer", "double"))
    add_ensemble(repository, "twice", *chain("streamer", "streamer"))
    add_ensemble(repository, "outer", *chain("twice"))
    with serving(command, repository, "--metrics-config=histogram_latencies=true") as running:
        yield running


def events(body):
    return [json.loads(event.removeprefix(b"data: ")) for event in body.split(b"\n\n")[:-1]]


def test_ordinary_answers_keep_the_order_of_their_requests_and_decoupled_ones_overtake(stream, gate):
    stream.send("double", floats([1]), parameters=gate.parameters)
    stream.send("double", floats([2]))
    stream.send("absent", floats([3]))
    stream.send("streamer", floats([7]))
    assert stream.take(2) == [7, 8]
    gate.open()
    first, second, error = stream.take(3)
    assert (first, second, "absent" in error.message()) == (2, 4, True)


def test_answers_that_wait_for_their_turn_do_not_keep_their_inputs(repository, gate):
    add_python(repository, "slow")
    add_python(repository, "quick")
    with serving("serve", repository) as server, server.stream() as stream:
        memory, large = psutil.Process(server.child.pid).memory_info, np.zeros((1, 2**20), np.float32)
        stream.send("slow", floats([1]), parameters=gate.parameters)
        before = memory().rss
        for count in range(1, 51):
            stream.send("quick", large, parameters={"do": "refuse"})
            eventually(lambda count=count: server.statistics("quick")["inference_stats"]["fail"]["count"] == count)
        assert memory().rss - before < 25 * large.nbytes
        gate.open()


def test_closing_the_sending_side_still_delivers_many_streams_each_in_order(stream):
    for start in range(0, 2000, 200):
        stream.send("streamer", floats([start]), parameters={"count": 200})
    assert sorted(stream.finish(), key=lambda y: y // 200) == list(range(2000))


def test_a_stream_that_ends_long_after_its_batch_is_counted_with_no_further_traffic(server, stream, gate):
    stream.send("long", floats([1]), parameters=gate.parameters)
    assert stream.take(1) == [1]
    eventually(lambda: server.statistics("long")["execution_count"])
    gate.open()
    eventually(lambda: server.statistics("long")["inference_stats"]["success"]["count"] == 1, patience_s=10)


def test_an_error_is_one_response_among_the_others(stream):
    stream.send("streamer", floats([1]), parameters={"then": "fail"})
    first, error, last = stream.finish()
    assert (first, error.message(), last) == (1, "told to fail", 2)


def test_with_triton_grpc_error_the_first_error_is_the_streams_status_and_the_rest_is_cancelled(server, gate):
    with server.stream(triton_grpc_error="true") as stream:
        stream.send("streamer", floats([1]), parameters=gate.parameters)
        assert stream.take(1) == [1]
        stream.send("double", floats([1]), parameters={"do": "refuse"})
        assert stream.next().status() == "StatusCode.INVALID_ARGUMENT"
        gate.wait_until("cancelled")


@pytest.mark.parametrize("model", ["streamer", "outer"])
def test_cancelling_a_stream_reaches_the_model(stream, gate, model):
    stream.send(model, floats([1]), parameters=gate.parameters)
    assert stream.take(1) == [1]
    stream.cancel()
    gate.wait_until("cancelled")


def test_a_model_that_forgets_the_final_flag_does_not_leave_its_caller_waiting(stream):
    stream.send("streamer", floats([1]), parameters={"then": "forget"})
    assert stream.finish() == [1, 2]


def test_a_model_that_dies_in_mid_stream_ends_it_with_an_error_and_is_not_run_again(server, stream):
    stream.send("streamer", floats([1]), parameters={"then": "exit"})
    first, error = stream.finish()
    eventually(lambda: server.post(GENERATE, {"X": 1, "count": 1}).status == 200)
    eventually(lambda: server.get("/v2/health/ready").status == 200)
    assert (first, "exited with status 3" in error.message()) == (1, True)


@pytest.mark.parametrize(("model", "factor"), [("streamer", 1), ("piped", 2)])
def test_large_responses_arrive_whole_and_in_order(stream, model, factor):
    sent = np.arange(600_000, dtype=np.float32)[None]
    stream.send(model, sent, parameters={"count": 8})
    assert all(np.array_equal(stream.next(), (sent * factor + index) * factor) for index in range(8))


@pytest.mark.parametrize(("model", "expected"), [("piped", [4, 6, 8]), ("outer", [1, 2, 3, 2, 3, 4, 3, 4, 5])])
def test_each_response_of_a_decoupled_step_goes_through_the_rest_of_its_ensemble(stream, model, expected):
    stream.send(model, floats([1]), parameters={"count": 3}, enable_empty_final_response=True)
    assert stream.finish() == [*expected, None]


def test_a_decoupled_steps_error_ends_its_ensemble_after_what_came_before(stream):
    stream.send("piped", floats([1]), parameters={"then": "fail"})
    first, error = stream.finish()
    assert (first, "step 'streamer': told to fail" in error.message()) == (4, True)


@pytest.mark.parametrize("model", ["streamer", "piped"])
def test_a_call_for_one_answer_is_told_how_to_reach_a_decoupled_model(server, protocol, model):
    with pytest.raises(InferenceServerException, match=r"is decoupled.*generate_stream"):
        server.infer(model, {"X": floats([1])}, protocol)
    assert server.post(f"/v2/models/{model}/infer", json_request(1)).status == 501


def test_generate_takes_a_decoupled_model_only_if_it_responds_once(server):
    none, one, two = (server.post(GENERATE, {"X": [1, 2], "id": "a", "count": count}) for count in range(3))
    assert one.json == {"id": "a", "model_name": "streamer", "model_version": "1", "Y": [1, 2]}
    assert [(answer.status, "generate_stream" in answer.json["error"]) for answer in (none, two)] == [(400, True)] * 2


def test_an_error_is_a_status_before_the_first_event_and_an_event_after_it(server):
    assert server.post("/v2/models/double/generate_stream", {"X": 1, "do": "refuse"}).status == 400
    late = server.post(GENERATE_STREAM, {"X": 1, "parameters": {"then": "fail"}})
    assert [event.get("Y") or event["error"] for event in events(late.body)] == [1, "told to fail", 2]


def test_a_connection_serves_on_after_a_stream(server):
    connection, found = http.client.HTTPConnection(server.http), []
    for count in (2, 0, 1):
        connection.request("POST", GENERATE_STREAM, json.dumps({"X": 1, "count": count}))
        found.append(([event["Y"] for event in events(connection.getresponse().read())], connection.sock))
    assert found == [([1, 2], kept := found[0][1]), ([], kept), ([1], kept)] and kept
    connection.close()


def posted(server, version, fields):
    host, port = server.http.split(":")
    connection, body = socket.create_connection((host, port)), json.dumps(fields)
    head = f"POST {GENERATE_STREAM} HTTP/{version}\r\nHost: {host}\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_http_1_0_gets_its_events_without_chunks_until_the_connection_closes(server):
    with posted(server, "1.0", {"X": 1}) as connection, connection.makefile("rb") as response:
        head, body = response.read().split(b"\r\n\r\n")
    assert b"chunked" not in head and [event["Y"] for event in events(body)] == [1, 2]


def test_a_model_sees_that_the_reader_of_its_events_has_left(server, gate):
    with posted(server, "1.1", {"X": 1, **gate.parameters}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    gate.wait_until("cancelled")


def test_each_response_of_a_stream_has_its_own_parameters(server, stream):
    stream.send("streamer", floats([1]), parameters={"numbered": True})
    found = [stream.next_result().get_response().parameters for _ in range(2)]
    assert [(each["index"].int64_param, "triton_final_response" in each) for each in found] == [(0, True), (1, True)]
    assert [each["index"] for each in events(server.post(GENERATE_STREAM, {"X": 1, "numbered": True}).body)] == [0, 1]


@pytest.mark.parametrize("model", ["streamer", "twice"])
def test_a_first_response_is_timed_while_its_stream_goes_on(server, stream, gate, model):
    def timed():
        return server.metric("nv_inference_first_response_histogram_ms_count", model=model)

    before = timed()
    stream.send(model, floats([1]), parameters=gate.parameters)
    eventually(lambda: timed() > before)
    assert server.metric("nv_inference_first_response_histogram_ms_count", model="double") is None

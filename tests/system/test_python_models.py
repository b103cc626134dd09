"""Models that call models, from Python or as conditional steps, and the parameters of a response."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from kit.repository import BATCHED, DECOUPLED, add_ensemble, add_python, parameter, step, tensor
from kit.server import as_inputs, floats, json_request, serving

OPTIONAL = "optional: true"
PARAMETERS = {"do": "return parameters", "text": "é", "yes": True, "low": -(2**63), "half": 0.5}


def run_if(key, condition):
    return parameter(f"inferbus.run_if.{key}", condition)


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    add_python(repository, "delegate", "delegate", "")
    fours = "dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 600000000 }"
    add_python(repository, "fours", config=BATCHED + fours)
    add_python(repository, "double", config=BATCHED + parameter("factor", 2))
    add_python(repository, "streamer", "streamer", BATCHED + DECOUPLED)
    either = tensor("input", "A", more=OPTIONAL) + tensor("input", "B", more=OPTIONAL)
    add_python(repository, "add", "add", f"max_batch_size: 8 {either} {tensor('output', 'Y')}")

    def double(source, target):
        return step("double", {"X": source}, {"Y": target})

    switched = BATCHED + tensor("input", "GO", "BOOL", more=OPTIONAL)
    branches = double("X", "a"), double("X", "half of b"), double("half of b", "b")
    join = step("add", {"A": "a", "B": "b"}, {"Y": "Y"})
    add_ensemble(repository, "fork", *branches, join, config=switched + run_if(0, "GO") + run_if(1, "not GO"))
    add_ensemble(repository, "if_any", double("X", "Y"), config=BATCHED + run_if("double", "X"))
    streaming = step("streamer", {"X": "X"}, {"Y": "a"})
    add_ensemble(repository, "maybe_stream", streaming, double("a", "Y"), config=switched + run_if("streamer", "GO"))
    add_ensemble(repository, "no_such_step", double("X", "Y"), config=BATCHED + run_if("triple", "X"))
    add_ensemble(repository, "no_such_tensor", double("X", "Y"), config=BATCHED + run_if(0, "GO"))
    with serving(command, repository, "--exit-on-error=false") as running:
        yield running


def delegated(server, target, x, **orders):
    return server.infer("delegate", {"X": x}, parameters={"target": target, **orders})["Y"]


def test_a_model_may_write_its_own_config(server):
    assert server.get("/v2/models/delegate").json["inputs"] == [{"name": "X", "datatype": "FP32", "shape": [-1, -1]}]


@pytest.mark.parametrize("size", [0, 2, 600_000])
def test_a_model_calls_another_with_tensors_of_any_size(server, size):
    sent = np.arange(size, dtype=np.float32)[None]
    assert np.array_equal(delegated(server, "double", sent), sent * 2)
    assert np.array_equal(delegated(server, "streamer", sent, how="stream"), np.hstack([sent, sent + 1]))


def test_gathered_calls_are_under_way_together(server):
    assert delegated(server, "fours", floats([0]), how="gather", do="count batch").tolist() == [[4] * 4]


def test_a_decoupled_target_may_be_awaited(server):
    assert delegated(server, "streamer", floats([1]), how="async stream", count=3).tolist() == [[1, 2, 3]]


def test_a_stream_that_its_caller_drops_is_cancelled(server, gate):
    assert delegated(server, "streamer", floats([1]), how="first of stream", **gate.parameters).item() == 1
    gate.wait_until("cancelled")


def test_a_call_ends_at_the_request_timeout_and_its_target_is_told(command, repository, gate):
    add_python(repository, "delegate", "delegate", "")
    add_python(repository, "held", config=BATCHED)
    inputs, orders = as_inputs({"X": floats([1])}, "grpc"), {"target": "held", **gate.parameters}
    with serving(command, repository, "--request-timeout-secs=2") as server, server.client("grpc") as client:
        with pytest.raises(InferenceServerException, match="'held' did not answer within 2 s"):
            client.infer("delegate", inputs, parameters=orders, client_timeout=60)
        gate.wait_until("cancelled")


@pytest.mark.parametrize(
    ("orders", "status", "words"),
    [
        ({"target": "absent"}, "404", "absent"),
        ({"target": "double", "do": "refuse"}, "400", "told to refuse"),
        ({"target": "streamer"}, "501", "decoupled=True"),
        ({"target": "streamer", "how": "stream", "then": "fail"}, "500", "told to fail"),
    ],
)
def test_a_failed_call_is_a_response_that_keeps_its_code(server, orders, status, words):
    with pytest.raises(InferenceServerException, match=words) as caught:
        delegated(server, x=floats([1]), **orders)
    assert caught.value.status() == status


@pytest.mark.parametrize(("model", "more"), [("double", {}), ("delegate", {"target": "double"})])
def test_a_responses_parameters_reach_the_caller_with_their_types(server, model, more):
    sent = PARAMETERS | {"high": 2**64 - 1}
    assert server.post(f"/v2/models/{model}/infer", json_request(1, parameters=sent | more)).json["parameters"] == sent
    with server.client("grpc") as client:
        response = client.infer(model, as_inputs({"X": floats([1])}, "grpc"), parameters=PARAMETERS | more)
    found = {key: value.ListFields()[0][1] for key, value in response.get_response().parameters.items()}
    assert found == PARAMETERS and found["yes"] is True


def test_only_the_response_that_was_given_parameters_has_any(server, threads):
    def call(order):
        return server.post("/v2/models/fours/infer", json_request(1, parameters={"do": order})).json.get("parameters")

    assert list(threads.map(call, ["", "return parameters", "", ""])) == [None, {"do": "return parameters"}, None, None]


@pytest.mark.parametrize(("go", "expected"), [([True], 2), ([False, True], 2), ([False], 4), ([], 4), (None, 4)])
def test_a_false_empty_or_missing_condition_skips_a_step_and_all_that_needs_it(server, go, expected):
    switch = {} if go is None else {"GO": np.array([go], bool)}
    assert server.infer("fork", {"X": floats([1]), **switch})["Y"].item() == expected


def test_a_skipped_step_does_not_run_and_its_output_is_left_out(server, protocol):
    assert server.infer("if_any", {"X": floats([])}, protocol, parameters={"do": "raise"}) == {}
    assert server.infer("if_any", {"X": floats([0])}, protocol)["Y"].item() == 0


def test_a_skipped_decoupled_step_ends_its_stream(server):
    with server.stream() as stream:
        stream.send("maybe_stream", floats([1]))
        assert stream.finish() == [None]


@pytest.mark.parametrize(("model", "words"), [("no_such_step", "run_if.triple"), ("no_such_tensor", "'GO'")])
def test_a_condition_that_names_nothing_fails_the_load(server, model, words):
    (row,) = (row for row in server.post("/v2/repository/index").json if row["name"] == model)
    assert (row["state"], words in row["reason"]) == ("UNAVAILABLE", True)

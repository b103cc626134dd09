"""Sequence batching on one worker. test_fleet.py has several."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from kit.processes import eventually
from kit.repository import BATCHED, DECOUPLED, add_python, parameter
from kit.sequences import DIRECT, NEVER_IDLE, OLDEST, advance
from kit.server import floats, serving

STATE = """state {
    input_name: "LAST" output_name: "NEXT" data_type: TYPE_FP32 dims: [-1]
    initial_state { name: "hundred" data_type: TYPE_FP32 dims: [1] data_file: "hundred" }
}"""


@pytest.fixture(scope="module")
def repository(command, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    add_python(repository, "direct", "tally", DIRECT)
    add_python(repository, "oldest", "tally", OLDEST)
    for name, policy in (("state", ""), ("streamed_state", DECOUPLED)):
        config = f"{BATCHED} {policy} sequence_batching {{ oldest {{}} {NEVER_IDLE} {STATE} }}"
        (folder := add_python(repository, name, "carry", config) / "initial_state").mkdir()
        floats([100]).tofile(folder / "hundred")
    iterative = "sequence_batching { iterative_sequence: true oldest {} }"
    add_python(repository, "countdown", "countdown", BATCHED + DECOUPLED + iterative)
    return repository


@pytest.fixture(scope="module")
def server(command, repository):
    with serving(command, repository, "--model-control-mode=explicit", "--load-model=*") as running:
        yield running


@pytest.mark.parametrize("model", ["direct", "oldest"])
def test_more_sequences_than_slots_each_keep_their_own_sum(server, threads, protocol, model):
    def run(key):
        return [advance(server, model, key, key, protocol, start=n == 0, end=n == 3) for n in range(4)]

    assert list(threads.map(run, range(1, 9))) == [[key, 2 * key, 3 * key, 4 * key] for key in range(1, 9)]


def test_direct_gives_a_sequence_one_place_in_every_batch_and_a_third_waits_for_it(server, threads):
    assert [advance(server, "direct", key, key, start=True) for key in (1, 2)] == [1, 2]
    third = threads.submit(advance, server, "direct", 3, 30, start=True, end=True)
    server.wait_for_pending("direct", 1)
    assert (advance(server, "direct", 2, 0, do="count batch"), third.done()) == (2, False)
    assert (advance(server, "direct", 1, 1, end=True), third.result()) == (2, 30)
    assert advance(server, "direct", 2, 2, end=True) == 4


def test_requests_sent_ahead_run_in_order_though_large_ones_travel_apart(stream):
    sent = [np.full((1, 400_000), n, np.float32) for n in range(1, 7)]
    for n, x in enumerate(sent):
        stream.send("oldest", x, sequence_id=1, sequence_start=n in (0, 3), sequence_end=n in (2, 5))
    assert [stream.next()[0, -1] for _ in sent] == [1, 3, 6, 4, 9, 15]


def test_cancelling_a_waiting_request_ends_its_sequence_rather_than_leave_a_gap(server, stream, gate):
    stream.send("oldest", floats([1]), sequence_id=1, sequence_start=True, parameters=gate.parameters)
    gate.wait_until("entered")
    server.wait_for_pending("oldest", 0)
    stream.send("oldest", floats([2]), sequence_id=1)
    server.wait_for_pending("oldest", 1)
    stream.cancel()
    gate.wait_until("cancelled")
    server.wait_for_pending("oldest", 0)
    with pytest.raises(InferenceServerException, match="is not open"):
        advance(server, "oldest", 1, 3)


def test_the_sequences_of_an_instance_that_dies_are_refused_until_they_start_again(server):
    advance(server, "oldest", 1, 1, start=True)
    with pytest.raises(InferenceServerException, match="exited with status 3"):
        advance(server, "oldest", 2, 1, start=True, do="exit")
    eventually(lambda: server.get("/v2/models/oldest/ready").status == 200)
    assert advance(server, "oldest", 3, 5, start=True, end=True) == 5
    with pytest.raises(InferenceServerException, match="is not open"):
        advance(server, "oldest", 1, 1)


def test_implicit_state_starts_from_its_file_stays_hidden_and_outlives_a_failed_request(server):
    assert list(server.infer("state", {"X": floats([1])}, sequence_id=1, sequence_start=True)) == ["Y"]
    assert advance(server, "state", "other", 5, start=True, end=True) == 105
    with pytest.raises(InferenceServerException, match="told to refuse"):
        advance(server, "state", 1, 50, do="refuse")
    assert [advance(server, "state", 1, 2), advance(server, "state", 1, 7, start=True, end=True)] == [103, 107]


def test_implicit_state_may_grow_large(server):
    large = np.ones((1, 400_000), np.float32)
    server.infer("state", {"X": large}, sequence_id=1, sequence_start=True)
    server.infer("state", {"X": large * 7}, sequence_id=2, sequence_start=True, sequence_end=True)
    assert np.array_equal(server.infer("state", {"X": floats([1])}, sequence_id=1, sequence_end=True)["Y"], large * 102)


def test_a_decoupled_request_waits_for_the_state_of_the_one_before(server, stream, gate):
    stream.send("streamed_state", floats([1]), sequence_id=1, sequence_start=True, parameters=gate.parameters)
    stream.send("streamed_state", floats([2]), sequence_id=1, sequence_end=True)
    gate.wait_until("entered")
    stream.send("streamed_state", floats([50]), sequence_id=2, sequence_start=True, sequence_end=True)
    assert stream.take(1) == [150]
    gate.open()
    assert stream.finish() == [101, 103]


def test_iterative_requests_need_no_id_and_each_runs_to_its_own_end(server, threads):
    def run(x):
        with server.stream() as stream:
            stream.send("countdown", floats([x]))
            return stream.finish()

    assert list(threads.map(run, range(1, 13))) == [list(range(x, 0, -1)) for x in range(1, 13)]


def test_an_iterative_request_is_joined_between_passes_and_stops_when_its_caller_leaves(server, stream):
    def batch_of_a_newcomer():
        return server.post("/v2/models/countdown/generate", {"X": 1}).json["batch"]

    stream.send("countdown", floats([0]))  # which never reaches 1
    assert (stream.take(2), batch_of_a_newcomer()) == ([0, -1], 2)
    stream.cancel()
    eventually(lambda: batch_of_a_newcomer() == 1)


def test_an_open_sequence_finishes_on_the_old_model_after_a_reload(server, repository):
    old = advance(server, "direct", 1, 1, start=True, do="name process")
    add_python(repository, "direct", "tally", DIRECT + parameter("factor", 10))
    assert server.post("/v2/repository/models/direct/load").status == 200
    assert advance(server, "direct", 2, 1, start=True, end=True) == 10
    assert advance(server, "direct", 1, 1, end=True) == 2
    eventually(lambda: old not in [process.pid for process in server.descendants()])


def test_after_sigterm_an_open_sequence_goes_on_to_its_end_and_no_other_starts(command, tmp_path):
    add_python(tmp_path / "models", "direct", "tally", DIRECT)
    with serving(command, tmp_path / "models") as server:
        assert advance(server, "direct", 1, 5, start=True) == 5
        server.child.terminate()
        eventually(lambda: server.get("/v2/health/ready").status != 200)
        with pytest.raises(InferenceServerException, match="shutting down"):
            advance(server, "direct", 2, 1, start=True)
        assert [advance(server, "direct", 1, 2), advance(server, "direct", 1, 3, "grpc", end=True)] == [7, 10]
        assert server.child.wait() == 0

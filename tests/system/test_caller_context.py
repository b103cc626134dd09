"""A model's calls to other models have the tenant, the priority and the end of the request that led to them."""

import json

import pytest
from tritonclient.utils import InferenceServerException

from inferbus.system.errors import Code
from kit.keys import add_key, bearer
from kit.processes import eventually
from kit.repository import BATCHED, DECOUPLED, Gate, add_ensemble, add_python, parameter, step
from kit.sequences import OLDEST
from kit.server import floats, serving

START, END = 1, 2
FRONTS = [("plain", "execute"), ("plain", "pool"), ("streaming", "task"), ("streaming", "thread"), ("wrapped", "")]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.json"
    return {"file": path} | {name: bearer(add_key(path, name)) for name in ("red", "blue")}


@pytest.fixture(scope="module")
def server(command, keys, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    add_python(repository, "plain", "front", f"{BATCHED} dynamic_batching {{}} instance_group {{ count: 1 }}")
    add_python(repository, "streaming", "front", BATCHED + DECOUPLED)
    add_python(repository, "once", "front", BATCHED + parameter("inferbus.at_most_once", "true"))
    add_ensemble(repository, "wrapped", step("plain", {"X": "X"}, {"Y": "Y"}))
    ranked = "dynamic_batching { priority_levels: 2 default_priority_level: 2 } response_cache { enable: true }"
    add_python(repository, "back", config=BATCHED.replace("8", "1") + ranked)
    add_python(repository, "tally", "tally", OLDEST)
    flags = f"--keys-file={keys['file']}", "--cache-config=local,size=1000000"
    with serving(command, repository, *flags) as running:
        yield running


def ask(server, key, front, x, **orders):
    with server.stream(**key) as stream:
        stream.send(front, floats([x]), parameters=orders)
        return stream.take(1)[0]


@pytest.mark.parametrize(("front", "place"), FRONTS)
def test_two_tenants_with_one_session_behind_a_model_have_two(server, keys, front, place):
    def advance(tenant, x, flags=0):
        return ask(server, keys[tenant], front, x, target="tally", session=7, flags=flags, **{"from": place})

    assert advance("red", 1, START) == 1
    assert "sequence 7 of model 'tally' is not open" in str(advance("blue", 100))
    assert advance("blue", 100, START) == 100
    assert (advance("red", 1, END), advance("blue", 1, END)) == (2, 101)


def test_a_call_gets_only_its_own_tenants_cached_answers_whatever_the_model_claims(server, keys):
    def runs(tenant):
        return ask(server, keys[tenant], "plain", 5, target="back", do="count runs", claim="red")

    eventually(lambda: runs("red") == runs("red"))
    assert runs("red") < runs("blue")


def test_tenants_that_wait_together_are_not_batched_for_a_model_that_makes_calls(server, keys, gate):
    with server.stream(**keys["red"]) as red, server.stream(**keys["blue"]) as blue:
        red.send("plain", floats([0]), parameters={"target": "back", **gate.parameters})
        gate.wait_until("entered")
        for x, stream in enumerate((red, blue), 1):
            stream.send("plain", floats([x]), parameters={"target": "tally", "session": 8, "flags": START | END})
        server.wait_for_pending("plain", 2)
        gate.open()
        assert (sorted(red.take(2)), blue.take(1)) == ([0, 1], [2])


def test_a_thread_that_serves_two_tenants_must_name_the_request_of_a_call_in_a_sequence(server, keys, gate):
    orders = {"target": "tally", "session": 9, "flags": START | END, "from": "queue"}
    assert ask(server, keys["blue"], "streaming", 3, **orders) == 3
    with server.stream(**keys["red"]) as red:
        red.send("streaming", floats([0]), parameters={"target": "back", "from": "queue", **gate.parameters})
        gate.wait_until("entered")
        assert "trace=request.trace()" in str(ask(server, keys["blue"], "streaming", 3, **orders))
        assert ask(server, keys["blue"], "streaming", 3, named=True, **orders) == 3
        gate.open()
        assert red.take(1) == [0]


def test_a_thread_that_one_tenants_request_started_does_not_act_as_that_tenant_for_others(server, keys, gate):
    orders = {"target": "tally", "session": 10, "from": "engine"}
    with server.stream(**keys["red"]) as red:
        red.send("streaming", floats([4111]), parameters=orders | {"flags": START, "hold": True} | gate.parameters)
        gate.wait_until("entered")
        gate.open()
        assert "trace=request.trace()" in str(ask(server, keys["blue"], "streaming", 0, **orders))
        assert red.take(1) == [4111]
    assert ask(server, keys["blue"], "streaming", 1, flags=START | END, **orders) == 1
    assert ask(server, keys["red"], "streaming", 1, flags=END, **orders) == 4112


def test_a_thread_that_was_given_its_request_needs_no_naming_beside_another_tenants_stream(server, keys, gate):
    with server.stream(**keys["red"]) as red:
        red.send("streaming", floats([0]), parameters={"target": "back", "from": "thread", **gate.parameters})
        gate.wait_until("entered")
        for place in ("thread", "task", "pool"):
            orders = {"target": "tally", "session": 11, "flags": START | END, "from": place}
            assert ask(server, keys["blue"], "streaming", 3, **orders) == 3
        gate.open()
        assert red.take(1) == [0]


@pytest.mark.parametrize(("front", "place"), [*FRONTS, ("streaming", "queue")])
def test_a_caller_that_leaves_ends_the_calls_made_for_it(server, keys, gate, front, place):
    with server.stream(**keys["red"]) as stream:
        orders = {"target": "back", "from": place, "named": place == "queue", **gate.parameters}
        stream.send(front, floats([1]), parameters=orders)
        gate.wait_until("entered")
    gate.wait_until("cancelled")


def test_after_its_deadline_a_requests_calls_end_and_later_ones_are_refused(server, keys, gate, tmp_path):
    orders = {"target": "back", "report": str(report := tmp_path / "codes"), **gate.parameters}
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        server.infer("plain", {"X": floats([1])}, "grpc", parameters=orders, headers=keys["red"], client_timeout=1.5)
    eventually(lambda: report.exists() and report.read_text())
    assert json.loads(report.read_text()) == [Code.CANCELLED] * 2


def test_a_model_with_side_effects_finishes_its_calls(server, keys, gate, tmp_path):
    (tmp_path / "codes.open").touch()
    orders = {"target": "back", "report": str(report := tmp_path / "codes"), **gate.parameters}
    with server.stream(**keys["red"]) as stream:
        stream.send("once", floats([1]), parameters=orders)
        gate.wait_until("entered")
    assert ask(server, keys["red"], "plain", 1, target="tally", session=1, flags=START | END) == 1  # a round trip later
    gate.open()
    eventually(lambda: report.exists() and report.read_text())
    assert json.loads(report.read_text()) == [0, 0]


def test_a_call_has_its_requests_priority(server, keys, tmp_path):
    gate, orders = Gate(tmp_path / "gate"), {"target": "back", "do": "count runs", "from": "thread"}
    with server.stream(**keys["red"]) as usual, server.stream(**keys["red"]) as urgent:
        usual.send("back", floats([0]), parameters=gate.parameters)
        gate.wait_until("entered")
        usual.send("streaming", floats([11]), parameters=orders)
        server.wait_for_pending("back", 1)
        urgent.send("streaming", floats([12]), parameters=orders, priority=1)
        server.wait_for_pending("back", 2)
        gate.open()
        assert urgent.take(1)[0] < max(usual.take(2))

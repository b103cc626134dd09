"""Like requests cross a quick ensemble together, and no caller can tell."""

import json
import random
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import psutil
import pytest

from kit.processes import eventually
from kit.repository import IN_PLACE, X_TO_Y, add_ensemble, add_python, step, tensor
from kit.server import Server, json_request, serving

CALLERS = 48
STEPS = ("head", "left", "right")
PORTS = f"max_batch_size: 256\n{X_TO_Y}{tensor('output', 'B', 'BOOL', [1])}"


class Callers(list):
    gateway = None
    sent = 0


@pytest.fixture(scope="module")
def repository(command, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    for name in STEPS:
        add_python(repository, name, "obeyer", PORTS + "dynamic_batching {}" + IN_PLACE)
    head, left = step("head", {"X": "X"}, {"Y": "a", "B": "B"}), step("left", {"X": "a"}, {"Y": "Y"})
    right = step("right", {"X": "a"}, {"Y": "Z"})
    add_ensemble(repository, "fork", head, left, right, config=PORTS + tensor("output", "Z"))
    return repository


@pytest.fixture(scope="module")
def server(command, repository):
    with serving(command, repository) as running:
        yield running


@pytest.fixture
def callers(server):
    with grouped_callers(server) as callers:
        yield callers


@contextmanager
def grouped_callers(server):
    """They have been seen to travel in groups, so the steps are known to be quick."""
    with ExitStack() as stack:
        callers = Callers(stack.enter_context(closing(HTTPConnection(server.http, timeout=60))) for _ in range(CALLERS))
        callers.gateway = next(iter(server.descendants("gateway")), None) or psutil.Process(server.child.pid)
        eventually(lambda: sum(answer["B"][0] for answer in ask(callers, {})) > CALLERS // 2)
        yield callers


def send(callers, ids):
    bodies = [json.dumps(json_request(number, -number, id=ids.get(number, ""))) for number in range(len(callers))]
    callers.sent += len(bodies)
    callers.gateway.suspend()  # so that they arrive together
    try:
        for caller, body in zip(callers, bodies, strict=True):
            caller.request("POST", "/v2/models/fork/infer", body.encode())
    finally:
        callers.gateway.resume()


def read(caller):
    answer = json.load(caller.getresponse())
    return answer.get("error") or {output["name"]: output["data"] for output in answer["outputs"]}


def ask(callers, ids):
    send(callers, ids)
    return list(map(read, callers))


def right_values(number):
    return [number + 2, 2 - number]


def successes(server):
    return [server.statistics(name)["inference_stats"]["success"]["count"] for name in (*STEPS, "fork")]


def test_each_caller_gets_its_own_answer_and_is_counted_once(command, repository, tmp_path):
    # A server of its own, counted from zero: statistics lag, so a count taken beforehand may be short.
    with Server(command, tmp_path, f"--model-repository={repository}") as server, grouped_callers(server) as callers:
        for _ in range(5):
            answers = ask(callers, {})
            assert [(each["Y"], each["Z"]) for each in answers] == [(right_values(n),) * 2 for n in range(CALLERS)]
        eventually(lambda: successes(server) == [callers.sent] * 4)


def test_an_odd_answer_or_a_failure_in_any_step_concerns_only_its_request(callers):
    chance = random.Random(1)
    for _ in range(25):
        odd = chance.sample(range(CALLERS), chance.randint(1, 3))
        orders = {n: (chance.choice(STEPS), chance.choice(["refuse", "raise", "grow", "swell"])) for n in odd}
        for number, answer in enumerate(ask(callers, {n: " ".join(order) for n, order in orders.items()})):
            name, order = orders.get(number, ("", ""))
            if order in ("refuse", "raise"):
                assert f"step '{name}'" in answer
                assert f"told to {order}" in answer
                continue
            repeats = {"grow": 2, "swell": 20_000}.get(order, 1)
            assert answer["Y"] == right_values(number) * (repeats if name != "right" else 1)
            assert answer["Z"] == right_values(number) * (repeats if name != "left" else 1)


def test_a_step_gets_no_more_rows_than_it_takes_when_an_earlier_one_makes_more(callers, repository):
    answers = ask(callers, dict.fromkeys(range(CALLERS), "head crop"))
    assert [each["Y"] for each in answers] == [right_values(n) * 64 for n in range(CALLERS)]
    assert not list(repository.glob("*/overfull"))


def test_a_request_that_kills_a_step_fails_alone(callers):
    answers = ask(callers, {CALLERS - 2: "left crash"})
    assert "step 'left'" in answers.pop(CALLERS - 2)
    assert [each["Y"] for each in answers] == [right_values(n) for n in range(CALLERS) if n != CALLERS - 2]


def test_a_caller_who_leaves_is_seen_by_the_model_and_costs_the_others_nothing(callers, repository):
    send(callers, {CALLERS - 1: "right wait"})
    eventually((repository / "right" / "waiting").exists)
    callers.pop().close()
    assert [read(caller)["Z"] for caller in callers] == [right_values(n) for n in range(CALLERS - 1)]

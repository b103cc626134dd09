"""Rollouts, through the command line, on `serve` and on two workers."""

import itertools
import json
from collections import Counter

import psutil
import pytest

from kit.processes import eventually, inferbus, is_running
from kit.repository import BATCHED, MODELS, add_ensemble, add_model, add_python, step
from kit.sequences import OLDEST, advance
from kit.server import floats, json_request, serving

NAMES = ["share", "sticky", "raising", "slow", "unloadable", "shadowed", "held", "step", "stuck", "late", "tidied"]
PUPPET = (MODELS / "puppet.py").read_text()
RUN = "        self.runs += 1\n"


@pytest.fixture(scope="module")
def repository(tmp_path_factory, command):
    repository = tmp_path_factory.mktemp("rollouts") / "models"
    for name in NAMES:
        add_python(repository, name)
    add_python(repository, "tally", "tally", OLDEST)
    add_ensemble(repository, "around", step("step", {"X": "X"}, {"Y": "Y"}), config=BATCHED)
    add_ensemble(repository, "outer", step("step", {"X": "X"}, {"Y": "Y"}), config=BATCHED)
    return repository


@pytest.fixture(scope="module")
def server(command, repository):
    # On demand, so that only the models of the tests that run are loaded. One is pinned, for the other path.
    with (repository / "share" / "config.pbtxt").open("a") as config:
        config.write('parameters { key: "inferbus.load" value { string_value: "pinned" } }')
    with serving(command, repository, "--load-on-demand", *["--workers=2"] * (command == "up")) as server:
        yield server


def add_version(repository, name, number=2, first=""):
    add_model(repository, name, files={"model.py": PUPPET.replace(RUN, f"        {first}\n{RUN}")}, versions=[number])


def order(server, model, action, expected=200, **fields):
    answer = server.post(f"/v2/repository/models/{model}/rollout", {"action": action, **fields})
    assert answer.status == expected, answer.body
    return answer.json


def rollout_of(server, model):
    return next(each for each in server.get("/v2/rollouts").json if each["model"] == model)


def version_for(server, model, **parameters):
    answer = server.post(f"/v2/models/{model}/infer", json_request(0, parameters=parameters))
    assert answer.status == 200, answer.body
    return int(answer.json["outputs"][0]["data"][0]) + 1


def versions(server, model, count):
    return Counter(version_for(server, model) for _ in range(count))


def test_a_canary_gets_its_share_then_is_promoted_and_the_promotion_undone(server, repository):
    def rollout(*arguments):
        done = inferbus("rollout", *arguments, "--url", server.http)
        assert done.returncode == 0, done.stderr
        return done.stdout

    add_version(repository, "share")
    assert "version 2 gets 10% of the requests" in rollout("start", "share", 2, "--max-slowdown=0")
    assert 17 <= versions(server, "share", 200)[2] <= 23
    assert server.get("/v2/models/share").json["versions"] == ["1", "2"]
    (changed,) = order(server, "share", "set", trial={"percent": 50})
    assert (changed["trial"]["percent"], changed["trial"]["max_slowdown"]) == (50, 0)
    assert 46 <= versions(server, "share", 100)[2] <= 54
    eventually(lambda: sum(each["answered"] for each in rollout_of(server, "share")["versions"]) == 300)
    assert json.loads(rollout("promote", "share", "--json"))[0]["phase"] == "promoted"
    assert versions(server, "share", 20) == {2: 20}
    assert server.get("/v2/models/share").json["versions"] == ["2"]
    order(server, "share", "rollback")
    assert versions(server, "share", 20) == {1: 20}


def test_a_key_always_meets_the_same_version_and_stays_as_the_share_grows(server, repository):
    add_version(repository, "sticky")
    order(server, "sticky", "start", version=2, trial={"percent": 30, "parameter": "user", "max_slowdown": 0})
    first, again = ([version_for(server, "sticky", user=f"u{n}") for n in range(60)] for _ in range(2))
    assert first == again and 8 <= first.count(2) <= 28
    order(server, "sticky", "set", trial={"percent": 70})
    later = [version_for(server, "sticky", user=f"u{n}") for n in range(60)]
    assert all(after >= before for before, after in zip(first, later, strict=True)) and later != first


@pytest.mark.parametrize(
    ("model", "flaw", "trial", "reason"),
    [
        ("raising", "raise ValueError('private'.upper())", {"max_slowdown": 0}, "the last with INTERNAL"),
        ("slow", "time.sleep(0.05)", {"max_latency_ms": 40, "max_slowdown": 0}, "95th percentile"),
    ],
)
def test_a_bad_candidate_is_rolled_back_and_fails_nobody(server, repository, model, flaw, trial, reason):
    add_version(repository, model, first=flaw)
    order(server, model, "start", version=2, trial={"percent": 50, "min_requests": 3, **trial})
    eventually(lambda: version_for(server, model) and rollout_of(server, model)["phase"] == "rolled back")
    assert reason in (shown := rollout_of(server, model)["reason"])
    assert "PRIVATE" not in shown + server.log  # a model's words may quote a request
    eventually(lambda: server.get(f"/v2/models/{model}").json["versions"] == ["1"])
    assert versions(server, model, 10) == {1: 10}
    assert "rolled back" in order(server, model, "promote", 400)["error"]


def test_a_candidate_that_is_missing_or_does_not_load_changes_nothing(server, repository):
    add_model(repository, "unloadable", files={"model.py": "import absent"}, versions=[2])
    assert "absent" in order(server, "unloadable", "start", 400, version=2)["error"]
    add_version(repository, "unloadable", 3)
    assert "not in every worker's repository" in order(server, "unloadable", "start", 400, version=9)["error"]
    assert versions(server, "unloadable", 10) == {1: 10}
    assert server.get("/v2/health/ready").status == 200


def test_a_rollback_does_not_wait_for_a_candidate_that_never_loads(server, repository, threads, tmp_path):
    source = f"import os, time\nopen(f'{tmp_path}/{{os.getpid()}}.pid', 'w')\ntime.sleep(1000)"
    add_model(repository, "stuck", files={"model.py": source}, versions=[2])
    starting = threads.submit(order, server, "stuck", "start", 400, version=2)
    loading = psutil.Process(int(eventually(lambda: next(tmp_path.glob("*.pid"), None)).stem))
    assert order(server, "stuck", "rollback")[0]["phase"] == "rolled back"
    assert "on request" in starting.result()["error"]
    assert versions(server, "stuck", 4) == {1: 4}
    eventually(lambda: not is_running(loading))


def test_a_request_that_fails_after_a_promotion_does_not_go_to_the_unloaded_version(server, repository, threads, gate):
    add_version(repository, "late", first="raise ValueError('the candidate failed')")
    assert version_for(server, "late") == 1
    order(server, "late", "start", version=2, trial={"percent": 100})
    body = json_request(0, parameters=gate.parameters)
    held = threads.submit(server.post, "/v2/models/late/infer", body)
    gate.wait_until("entered")
    order(server, "late", "promote")
    gate.open()
    assert "the candidate failed" in held.result().json["error"]


def test_an_ensembles_version_can_be_the_candidate(server, repository):
    def answering():
        return server.post("/v2/models/outer/infer", json_request(0)).json["model_version"]

    add_model(repository, "outer", versions=[2])
    order(server, "outer", "start", version=2, trial={"percent": 50, "max_slowdown": 0})
    assert {answering() for _ in range(10)} == {"1", "2"}
    order(server, "outer", "promote")
    assert {answering() for _ in range(4)} == {"2"}


def test_a_shadow_runs_and_is_never_heard(server, repository):
    add_version(repository, "shadowed")
    order(server, "shadowed", "start", version=2, trial={"percent": 100, "shadow": True, "max_slowdown": 0})
    assert versions(server, "shadowed", 10) == {1: 10}
    eventually(lambda: rollout_of(server, "shadowed")["versions"][1]["answered"])
    large = floats([1] * 2**19)
    assert (server.infer("shadowed", {"X": large}, "grpc")["Y"] == large).all()


def test_a_hold_keeps_newer_versions_out_until_it_is_cleared(server, repository):
    add_version(repository, "held")
    assert "version 7" in order(server, "held", "hold", 400, version=7)["error"]
    order(server, "held", "hold")
    assert versions(server, "held", 4) == {1: 4}
    assert order(server, "held", "clear") == []
    assert versions(server, "held", 4) == {2: 4}


def test_a_canary_reaches_ensembles_but_not_requests_that_name_a_version(server, repository):
    add_version(repository, "step")
    order(server, "step", "start", version=2, trial={"percent": 100})
    assert versions(server, "around", 4) == {2: 4}
    assert server.infer("step", {"X": floats([0])}, model_version="1")["Y"] == 0


def test_a_sequence_keeps_its_version_through_a_rollout(server, repository):
    add_python(repository, "tally", "tally", OLDEST, versions=[2])
    totals = [advance(server, "tally", 5, 1, start=True)]
    assert "cannot be shadowed" in order(server, "tally", "start", 400, version=2, trial={"shadow": True})["error"]
    for action, fields in (("start", {"version": 2, "trial": {"percent": 100}}), ("promote", {})):
        order(server, "tally", action, **fields)
        totals.append(advance(server, "tally", 5, 1, end=action == "promote"))
    assert totals == list(itertools.accumulate([1, 1, 1]))


@pytest.mark.parametrize(
    "fields",
    [
        {"action": "begin"},
        {"action": "start"},
        {"action": "start", "version": 2, "trial": {"percent": 101}},
        {"action": "start", "version": 2, "trial": {"share": 1}},
        {"action": "set"},
        {"action": "start", "version": 1},
    ],
)
def test_a_wrong_command_is_refused(server, fields):
    assert server.post("/v2/repository/models/around/rollout", fields).status == 400


def test_a_promotion_stands_if_the_earlier_version_has_left_the_repository(server, repository, tmp_path):
    add_version(repository, "tidied")
    order(server, "tidied", "start", version=2), order(server, "tidied", "promote")
    (repository / "tidied/1").rename(tmp_path / "1")
    assert "nothing was rolled back" in order(server, "tidied", "rollback", 400)["error"]
    assert (rollout_of(server, "tidied")["phase"], version_for(server, "tidied")) == ("promoted", 2)
    (tmp_path / "1").rename(repository / "tidied/1")
    order(server, "tidied", "rollback")
    assert versions(server, "tidied", 4) == {1: 4}

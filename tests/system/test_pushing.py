"""Models that are pushed to a fleet, on workers that have no repository."""

import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack

import pytest
import redis as redis_client

from kit.fleet import Fleet
from kit.processes import INFERBUS, Nats, eventually, inferbus
from kit.repository import BATCHED, add_ensemble, add_model, add_python, parameter, step, tensor

MB = 2**20


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("pushing")) as fleet, fleet.worker(), fleet.gateway():
        yield fleet


def scaling(repository, name, factor, weights=b""):
    add_model(repository, name, files={"weights.bin": weights})
    return add_python(repository, name, config=BATCHED + parameter("factor", factor))


def test_a_push_returns_once_its_models_answer_and_a_removal_frees_the_store(fleet, repository):
    scaling(repository, "double", 2, os.urandom(9 * MB))
    add_ensemble(repository, "twice", step("double", {"X": "X"}, {"Y": "M"}), step("double", {"X": "M"}, {"Y": "Y"}))
    assert "twice: served by 1 of 1 worker" in fleet.models("push", repository).stdout
    assert fleet.y("twice") == 4
    listed = {row["name"]: row for row in json.loads(fleet.models("list", "--json").stdout)}
    assert (listed["double"]["versions"], listed["double"]["workers"], listed["double"]["bytes"] // MB) == ([1], 1, 9)

    config = (repository / "double/config.pbtxt").read_text()
    (repository / "double/config.pbtxt").write_text(config.replace('"2"', '"3"'))
    assert re.search(r"which [\d.]+k?B had to be sent", fleet.models("push", repository / "double").stdout)
    assert (fleet.y("twice"), fleet.stored_bytes() // MB) == (9, 9)

    (repository / "double/config.pbtxt").write_text(config.replace('"X"', '"Z"'))
    assert "'twice' fails" in fleet.models("push", repository / "double", status=1).stderr
    assert fleet.y("twice") == 9

    fleet.models("remove", "double", "twice")
    assert (fleet.status("double"), fleet.stored_bytes() // MB) == (404, 0)
    assert "'double' was not pushed" in fleet.models("remove", "double", status=1).stderr
    records = json.loads(inferbus("audit", "--json", "--target=double", **fleet.variables).stdout)
    assert [f"{record['action']} {record['outcome']}" for record in records] == [
        *("model.push done", "model.push done", "model.push failed"),
        *("model.remove done", "model.remove failed"),
    ]


def test_a_push_that_does_not_load_changes_nothing_even_for_a_later_worker(fleet, repository, threads):
    fleet.models("push", scaling(repository, "steady", 2))
    scaling(repository, "steady", "five"), scaling(repository, "innocent", 1)
    pushing, answers = threads.submit(fleet.models, "push", repository, status=1), set()
    while not pushing.done():
        answers.add(fleet.y("steady"))
    assert "could not convert" in pushing.result().stderr
    assert (answers, fleet.status("innocent"), fleet.front.get("/v2/health/ready").status) == ({2}, 404, 200)
    with redis_client.Redis.from_url(fleet.redis.url) as registry:
        registry.flushall()
    with fleet.worker() as later:
        later.wait_for_log("the worker is ready")
        assert "loaded model 'steady'" in later.log and "cannot load" not in later.log
    assert fleet.y("steady") == 2


def test_a_mistake_in_a_config_is_found_before_anything_is_sent(fleet, repository):
    folder = add_python(repository, "typo", config=BATCHED + tensor("inptu", "Z"))
    assert "config.pbtxt:5" in fleet.models("push", folder, status=1).stderr


def test_a_model_that_no_worker_takes_is_kept_only_on_request(fleet, repository):
    folder = add_python(repository, "picky", config=BATCHED + parameter("inferbus.labels", "site=far"))
    assert "no worker takes model 'picky'" in fleet.models("push", folder, status=1).stderr
    assert "served by 0 of" in fleet.models("push", folder, "--allow-unserved").stdout


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_push_that_ends_while_its_model_hangs_is_undone(fleet, repository, tmp_path, ending):
    fleet.models("push", scaling(repository, "quick", 1))
    scaling(repository, "quick", 7)
    hang = f"import pathlib, time\npathlib.Path({str(tmp_path / 'began')!r}).touch()\ntime.sleep(600)\n"
    (add_python(repository, "stuck") / "1/model.py").write_text(hang)
    with subprocess.Popen([*INFERBUS, "models", "push", repository], env=os.environ | fleet.variables) as pushing:
        eventually(lambda: (tmp_path / "began").exists() and fleet.y("quick") == 7)
        pushing.send_signal(ending)
    with redis_client.Redis.from_url(fleet.redis.url) as registry:  # rather than wait for its lease to end
        registry.delete(*registry.keys("*:role:push"), "nothing")
    eventually(lambda: fleet.y("quick") == 1 and fleet.status("stuck") == 404)


def test_what_is_pushed_outlives_both_brokers_and_wins_over_a_repository(repository, tmp_path):
    scaling(repository, "scale", 2), scaling(repository, "other", 3)
    with Fleet(tmp_path) as fleet, ExitStack() as stack:
        assert "no worker" in fleet.models("push", scaling(tmp_path / "new", "scale", 5)).stderr
        fleet.nats.stop()
        stack.enter_context(Nats(tmp_path, fleet.nats.port))
        with redis_client.Redis.from_url(fleet.redis.url) as registry:
            registry.flushall()
        stack.enter_context(fleet.worker(f"--model-repository={repository}"))
        stack.enter_context(fleet.gateway())
        assert (fleet.y("scale"), fleet.y("other")) == (5, 3)
        fleet.models("remove", "scale")
        assert fleet.y("scale") == 2

"""Workers without a repository serve what the others have."""

import contextlib
import json
import os
import shutil

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from kit.fleet import Fleet
from kit.processes import eventually, inferbus
from kit.repository import BATCHED, add_ensemble, add_model, add_python, parameter, step
from kit.server import floats

MB = 2**20
ELSEWHERE = parameter("inferbus.labels", "site=far")


def test_a_bare_worker_follows_a_polled_repository_and_outlives_its_owner(repository, tmp_path):
    add_python(repository, "far", config=BATCHED + ELSEWHERE)
    add_python(repository, "gone")
    add_model(repository, "far", files={"weights.bin": os.urandom(MB)})
    add_python(repository, "cold", config=BATCHED + ELSEWHERE + parameter("inferbus.load", "on_demand"))
    add_model(repository, "cold", files={"weights.bin": os.urandom(5 * MB)})
    flags = f"--model-repository={repository}", "--model-control-mode=poll", "--repository-poll-secs=0.1"
    with Fleet(tmp_path) as fleet, fleet.worker(*flags) as owner:
        owner.wait_for_log("the worker is ready")
        assert fleet.stored_bytes() == 0
        with fleet.worker("--labels=site=far") as bare, fleet.gateway("--min-workers=2"):
            assert (fleet.y("far"), fleet.stored_bytes() // MB) == (1, 1)
            assert (fleet.y("cold"), fleet.stored_bytes() // MB) == (1, 6)
            add_python(repository, "far", config=BATCHED + ELSEWHERE + parameter("factor", 2))
            shutil.rmtree(repository / "gone")
            eventually(lambda: fleet.y("far") == 2)
            bare.wait_for_log("unloaded model 'gone'")
            owner.stop()
            assert (fleet.y("far"), fleet.stored_bytes() // MB) == (2, 6)
            add_python(other := tmp_path / "other", "pushed")
            fleet.models("push", other)  # which removes from the store what nothing refers to
            with fleet.worker("--labels=site=far") as late:
                late.wait_for_log("the worker is ready")
                bare.stop()
                assert (fleet.y("far"), fleet.y("cold")) == (2, 1)


def test_orders_and_rollouts_reach_a_bare_worker(repository, tmp_path, threads):
    def instances(worker, model):
        found = []
        for each in worker.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):  # a replaced instance may be ending
                found += [each] * any(word.startswith(model) for word in each.cmdline())
        return found

    def ys(model):
        return set(threads.map(lambda _: gateway.infer(model, {"X": floats([1])})["Y"].item(), range(20)))

    add_python(repository, "first"), add_python(repository, "spare")
    flags = f"--model-repository={repository}", "--model-control-mode=explicit", "--load-model=first"
    with (
        Fleet(tmp_path) as fleet,
        fleet.worker(*flags),
        fleet.worker() as bare,
        fleet.gateway("--min-workers=2") as gateway,
        gateway.client("grpc") as client,
    ):
        eventually(lambda: instances(bare, "first"))
        add_python(repository, "later", config=BATCHED + parameter("factor", 2))
        add_ensemble(repository, "around", step("later", {"X": "X"}, {"Y": "Y"}))
        client.load_model("around")
        assert (len(instances(bare, "later")), instances(bare, "spare"), ys("around")) == (1, [], {2})

        add_python(repository, "later", config=BATCHED + parameter("factor", 3))
        client.load_model("later")
        assert ys("later") == {3}
        add_python(repository, "later", config=BATCHED + parameter("factor", "four"))
        with pytest.raises(InferenceServerException, match="could not convert"):
            client.load_model("later")
        assert ys("later") == {3}

        add_python(repository, "first", versions=[2])
        start = {"action": "start", "version": 2, "trial": {}}
        assert gateway.post("/v2/repository/models/first/rollout", start).status == 200
        assert len(instances(bare, "first")) == 2

        client.unload_model("around", unload_dependents=True)
        eventually(lambda: not instances(bare, "later"))


def test_a_worker_on_another_host_joins_and_answers(repository, other_host):
    """The benchmark gives the worker a network of its own, and hides the repository from it."""
    add_python(repository, "double", config=BATCHED + parameter("factor", 2))
    add_ensemble(repository, "twice", step("double", {"X": "X"}, {"Y": "M"}), step("double", {"X": "M"}, {"Y": "Y"}))
    result = inferbus("bench", "join", f"--model-repository={repository}", "--requests=3", "--size=50000", "--json")
    assert result.returncode == 0, result.stderr
    answers = json.loads(result.stdout)["Answers, beside a local server's"]
    assert [(row["model"], row["requests"], row["same"]) for row in answers] == [("double", 3, 3), ("twice", 3, 3)]

import json

import numpy as np
import pytest
import redis

from kit.keys import add_key, bearer
from kit.processes import eventually, inferbus
from kit.repository import BATCHED, DECOUPLED, add_ensemble, add_python, parameter, step, tensor, watched
from kit.server import floats, serving

WINDOW = 40
ONE_NUMBER = "max_batch_size: 8\n" + tensor("input", "X", dims=[1]) + tensor("output", "Y", dims=[1])
TEXT = tensor("input", "T", "BYTES", [1]) + tensor("output", "T_out", "BYTES", [1])


@pytest.fixture(scope="module")
def repository(tmp_path_factory, command):
    repository = tmp_path_factory.mktemp("drift") / "models"
    add_python(repository, "numbers", config=BATCHED + watched(WINDOW))
    add_python(repository, "text", "mirror", TEXT + watched(WINDOW))
    add_python(repository, "stream", "streamer", ONE_NUMBER + DECOUPLED + watched(WINDOW))
    add_python(repository, "plain", config=BATCHED + parameter("inferbus.drift", "false"))
    add_ensemble(repository, "around", step("plain", {"X": "X"}, {"Y": "Y"}), config=BATCHED + watched(WINDOW))
    return repository


@pytest.fixture(scope="module")
def server(command, repository):
    with serving(command, repository, *["--workers=2"] * (command == "up")) as server:
        yield server


def drift_of(server, model):
    return next(each for each in server.get("/v2/drift").json if each["model"] == model)


def send(server, rng, shifted, models=("numbers", "around", "text")):
    """A window's worth for each model."""
    for model in models:
        for _ in range(WINDOW):
            text = str(rng.integers(10**6)) if shifted else " ".join(rng.choice(["one", "two", "three"], 5))
            numbers = floats(rng.normal(10 * shifted, 1, 4))
            server.infer(model, {"T": np.array([text], object)} if model == "text" else {"X": numbers})


def wait_for(server, models, **expected):
    eventually(lambda: all(expected.items() <= drift_of(server, model).items() for model in models))


def test_a_shifted_stream_raises_the_metric_and_an_unshifted_one_does_not(server):
    rng, models = np.random.default_rng(9), ("numbers", "around", "text")
    send(server, rng, shifted=False)
    wait_for(server, models, baseline_samples=WINDOW, recent_samples=0, state="learning")
    send(server, rng, shifted=False)
    wait_for(server, models, recent_samples=WINDOW, state="steady")
    assert all(server.metric("inferbus_drift_score", model=model) < 0.1 for model in models)
    send(server, rng, shifted=True)
    for model in models:
        for side in ("input", "output"):
            eventually(lambda m=model, s=side: server.metric("inferbus_drift_score", model=m, side=s) > 0.45)
    assert drift_of(server, "numbers")["state"] == "drifted"
    assert server.metric("inferbus_drift_samples", model="plain") is None

    assert server.post("/v2/repository/models/numbers/baseline").json[0]["state"] == "learning"
    assert server.metric("inferbus_drift_score", model="numbers") is None
    send(server, rng, True, ["numbers"])
    wait_for(server, ["numbers"], baseline_samples=WINDOW)
    if server.cluster_file.exists():
        with redis.from_url(json.loads(server.cluster_file.read_text())["redis"]) as store:
            assert store.delete(*store.keys("*drift::numbers"), *store.keys("*drift:1:numbers"))
    send(server, rng, True, ["numbers"])
    eventually(lambda: drift_of(server, "numbers")["state"] == "steady")


def test_of_a_stream_only_the_first_response_is_sampled(server):
    with server.stream() as stream:
        for _ in range(WINDOW + 20):
            stream.send("stream", floats([5]), parameters={"count": 3})
        stream.take(3 * (WINDOW + 20))
    wait_for(server, ["stream"], baseline_samples=WINDOW, recent_samples=20)
    medians = {each["side"]: (each["baseline"], each["recent"]) for each in drift_of(server, "stream")["tensors"]}
    assert medians == {"input": (5, 5), "output": (5, 5)}


def test_only_a_key_that_may_deploy_sees_the_values_of_other_callers(tmp_path):
    add_python(tmp_path / "models", "m", config=ONE_NUMBER + watched(20))
    keys = {role: bearer(add_key(tmp_path / "keys", role, role)) for role in ("infer", "deploy")}
    request = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [5]}]}
    with serving("serve", tmp_path / "models", f"--keys-file={tmp_path / 'keys'}") as server:

        def medians(role):
            (drift,) = server.send("GET", "/v2/drift", None, keys[role]).json
            return {each[side] for each in drift["tensors"] for side in ("baseline", "recent")}

        for _ in range(40):
            assert server.post("/v2/models/m/infer", request, headers=keys["deploy"]).status == 200
        eventually(lambda: medians("deploy") == {5})
        assert medians("infer") == {None}


def test_only_a_watched_model_has_a_baseline_to_learn(server):
    assert "inferbus.drift" in server.post("/v2/repository/models/plain/baseline").json["error"]
    assert server.post("/v2/repository/models/missing/baseline").status == 404


def test_a_shadows_disagreement_is_counted_and_listed(server, repository):
    def found():
        return server.get("/v2/rollouts").json[0]["versions"][1]["disagreement"] or {"compared": 0}

    add_python(repository, "plain", versions=[2])  # which adds 1
    trial = {"percent": 100, "shadow": True, "max_slowdown": 0}
    assert (
        server.post("/v2/repository/models/plain/rollout", {"action": "start", "version": 2, "trial": trial}).status
        == 200
    )
    for count, x in enumerate([floats([1]), floats([10**6]), np.ones((1, 100_000), np.float32), floats([10**6])], 1):
        assert (server.infer("plain", {"X": x})["Y"] == x).all()
        eventually(lambda count=count: found()["compared"] == count)
    assert found() == {"compared": 4, "differed": 2, "top_class_differed": 0, "mean_gap": pytest.approx(0.25, 1e-3)}
    assert server.metric("inferbus_shadow_differed", model="plain", version="2") == 2
    assert "Of 4 shadow answers compared, 50.0% differed" in inferbus("rollout", "list", f"--url={server.http}").stdout

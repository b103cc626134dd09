"""A version that was rolled back, replaced or unloaded stays out, whatever restarts or is down."""

import json
from types import SimpleNamespace

import pytest

from kit.fleet import Fleet
from kit.processes import Redis, eventually
from kit.repository import BATCHED, add_ensemble, add_python, parameter, step

ON_DEMAND = "--load-on-demand"  # so that only the models that are asked start a process
X_TO_Y = {"X": "X"}, {"Y": "Y"}


def scaling(repository, name, factor, versions=(1,)):
    """For 1, it answers `factor`, plus one for each version after the first."""
    return add_python(repository, name, config=BATCHED + parameter("factor", factor), versions=versions)


def order(server, model, action, expected=200, **fields):
    path, body = (action, fields) if action in ("load", "unload") else ("rollout", {"action": action, **fields})
    answer = server.post(f"/v2/repository/models/{model}/{path}", body)
    assert answer.status == expected, answer.body


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """A fleet whose only worker was replaced while Redis was away. Redis then came back empty."""
    folder = tmp_path_factory.mktemp("restarted")
    repository = folder / "models"
    for name in ("pushed", "overridden", "unloaded"):
        scaling(repository, name, 10)
    scaling(repository, "held", 10, versions=[1, 2]), scaling(repository, "lost", 10, versions=[1, 2])
    add_ensemble(repository, "around_overridden", step("overridden", *X_TO_Y))
    add_ensemble(repository, "around_unloaded", step("unloaded", *X_TO_Y))
    flags = f"--model-repository={repository}", "--model-control-mode=explicit", "--load-model=*", ON_DEMAND
    with Fleet(folder) as fleet, fleet.worker(*flags) as first, fleet.gateway() as gateway:
        fleet.models("push", scaling(folder / "new", "pushed", 20))
        config = gateway.get("/v2/models/overridden/config").json | {"parameters": {"factor": {"string_value": "20"}}}
        order(gateway, "overridden", "load", parameters={"config": json.dumps(config)})
        order(gateway, "unloaded", "unload")
        order(gateway, "held", "hold", version=1), order(gateway, "lost", "hold", version=1)
        fleet.redis.stop(), first.stop()
        (repository / "lost/1").rename(folder / "lost-1")
        with fleet.worker(*flags) as second:
            second.wait_for_log("the models wait for Redis")
            early = second.log
            with Redis(folder, fleet.redis.port):
                second.wait_for_log("the worker is ready")
                eventually(lambda: gateway.get("/v2/health/ready").status == 200 and fleet.status("pushed") == 200)
                yield SimpleNamespace(fleet=fleet, gateway=gateway, worker=second, early=early)


def test_a_worker_loads_nothing_until_it_knows_what_may_answer(restarted):
    assert "loaded model" not in restarted.early


@pytest.mark.parametrize(("model", "y"), [("pushed", 20), ("overridden", 20), ("around_overridden", 20), ("held", 10)])
def test_what_was_replaced_does_not_come_back_with_a_new_worker(restarted, model, y):
    assert restarted.fleet.y(model) == y
    assert restarted.worker.log.count(f"loaded model '{model}'") == 1


def test_an_ensemble_does_not_load_a_step_that_was_unloaded(restarted):
    fleet = restarted.fleet
    assert "loaded model 'unloaded'" not in restarted.worker.log.replace("unloaded model", "")
    eventually(lambda: (fleet.status("unloaded"), fleet.status("around_unloaded")) == (404, 503))
    order(restarted.gateway, "around_unloaded", "load")
    assert fleet.y("around_unloaded") == 10


def test_a_model_without_its_stable_version_waits_for_its_operator(restarted):
    fleet = restarted.fleet
    eventually(lambda: "its rollout has version 1 answer" in restarted.gateway.get("/v2/fleet").body.decode())
    eventually(lambda: fleet.status("lost") == 503)
    order(restarted.gateway, "lost", "clear")
    eventually(lambda: fleet.status("lost") == 200)
    assert fleet.y("lost") == 11


def test_a_push_must_bring_the_version_that_a_rollout_has_answer(restarted, repository):
    refusal = restarted.fleet.models("push", scaling(repository, "held", 30, versions=[2]), status=1).stderr
    assert "its rollout has version 1 answer" in refusal
    assert restarted.fleet.y("held") == 10

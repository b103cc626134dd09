"""A version that was rolled back, replaced or unloaded stays out, whatever restarts or is down."""

import asyncio
import json
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest

from inferbus_loadtest.chaos.cable import Cable
from kit.fleet import Fleet
from kit.processes import Redis, eventually, inferbus
from kit.repository import BATCHED, add_ensemble, add_python, parameter, step
from kit.server import floats, serving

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
    """A fleet that was stopped, and whose worker started again before Redis, which came back empty."""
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
        gateway.stop(), first.stop(), fleet.redis.stop()
        (repository / "lost/1").rename(folder / "lost-1")
        with fleet.worker(*flags) as second:
            second.wait_for_log("the models wait for Redis")
            early = second.log
            with Redis(folder, fleet.redis.port), fleet.gateway() as gateway:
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


async def test_a_worker_that_missed_a_rollback_and_a_push_gives_no_old_answer(repository, tmp_path):
    """One worker is frozen meanwhile, and another has NATS but no Redis. The push cannot load on either at first."""

    def change_and_ask():
        with (
            fleet.worker(*flags) as present,
            fleet.worker(*flags, SLOW="1") as frozen,
            fleet.worker(*flags, f"--redis=redis://127.0.0.1:{cable.port}", SLOW="1") as cut_off,
            fleet.gateway("--min-workers=3") as gateway,
        ):
            order(gateway, "rolled", "hold", version=2)
            frozen.child.send_signal(signal.SIGSTOP), cable.cut()
            try:
                order(gateway, "rolled", "hold", version=1)
                fleet.models("push", newer)
            finally:
                frozen.child.send_signal(signal.SIGCONT)
            cut_off.wait_for_log("model 'pushed' changed while this worker was cut off")
            answers = set()
            eventually(lambda: answers.add(ask()) or "'pushed' changed while this worker was cut off" in frozen.log)
            answers.update(ask() for _ in range(10))
            gate.touch(), loop.call_soon_threadsafe(cable.mend)
            present.stop(), cut_off.stop()
            eventually(lambda: fleet.status("pushed") == fleet.status("rolled") == 200)
            return answers | {ask()}

    def ask():
        return fleet.y("rolled"), fleet.y("pushed")

    scaling(repository, "rolled", 10, versions=[1, 2]), scaling(repository, "pushed", 10)
    with ((newer := scaling(tmp_path / "new", "pushed", 20)) / "1/model.py").open("a") as source:
        source.write(f"while 'SLOW' in os.environ and not Path('{(gate := tmp_path / 'open')}').exists():\n")
        source.write("    time.sleep(0.01)\n")
    flags, loop = [f"--model-repository={repository}"], asyncio.get_running_loop()
    with Fleet(tmp_path) as fleet:
        await (cable := Cable(fleet.redis.port)).lay()
        try:
            assert await asyncio.to_thread(change_and_ask) == {(10, 20)}
        finally:
            cable.remove()


def test_a_rollback_outlasts_a_restart_of_serve(repository, tmp_path):
    def answer(server):
        return server.infer("m", {"X": floats([1])})["Y"].item()

    scaling(repository, "m", 10)
    with serving("serve", repository, ON_DEMAND, XDG_STATE_HOME=str(tmp_path / "state")) as server:
        shutil.copytree(repository / "m/1", repository / "m/2")
        order(server, "m", "start", version=2), order(server, "m", "rollback")
    with serving("serve", repository, ON_DEMAND, XDG_STATE_HOME=str(tmp_path / "state")) as server:
        assert answer(server) == 10
        order(server, "m", "clear")
        assert (answer(server), list(tmp_path.glob("state/**/*.json"))) == (11, [])


def test_what_was_rolled_back_replaced_or_unloaded_under_up_stays_out_whatever_serves_next(repository, tmp_path):
    def answer(server, model="m"):
        return server.infer(model, {"X": floats([1])})["Y"].item()

    def scored(*flags):
        (rows := tmp_path / "in.jsonl").write_text('{"X": 1}\n')
        out = tmp_path / f"out-{len(flags)}.jsonl"
        done = inferbus("batch", "m", rows, "-o", out, f"--model-repository={repository}", *flags, **state)
        assert done.returncode == 0, done.stderr
        return np.ravel(json.loads(out.read_text())["Y"]).item()

    state = {"XDG_STATE_HOME": str(tmp_path / "state")}
    flags = "--model-control-mode=explicit", "--load-model=*", ON_DEMAND
    for name in ("m", "overridden", "unloaded"):
        scaling(repository, name, 10)
    with serving("up", repository, *flags, **state) as first:
        shutil.copytree(repository / "m/1", repository / "m/2")
        order(first, "m", "start", version=2), order(first, "m", "rollback"), order(first, "unloaded", "unload")
        config = first.get("/v2/models/overridden/config").json | {"parameters": {"factor": {"string_value": "20"}}}
        order(first, "overridden", "load", parameters={"config": json.dumps(config)})
    assert (scored(), scored("--ephemeral")) == (10, 11)
    with serving("up", repository, *flags, "--load-model=m", **state) as again:
        assert (answer(again), answer(again, "overridden")) == (10, 20)
        assert again.get("/v2/models/unloaded/ready").status != 200
    with serving("up", repository.rename(tmp_path / "moved"), *flags, **state) as moved:
        assert answer(moved) == 10
        order(moved, "m", "clear")
    with serving("serve", tmp_path / "moved", ON_DEMAND, **state) as cleared:
        assert answer(cleared) == 11


def test_a_rollback_leaves_a_cluster_alone_that_runs_or_has_state_of_its_own(repository, tmp_path):
    def answer(server):
        return server.infer("m", {"X": floats([1])})["Y"].item()

    state, own = {"XDG_STATE_HOME": str(tmp_path / "state")}, f"--data-dir={tmp_path / 'production'}"
    scaling(repository, "m", 10, versions=[1, 2])
    with serving("up", repository, **state):
        pass
    with serving("up", repository, own, **state) as production, serving("serve", repository, **state) as staging:
        order(staging, "m", "start", version=2, stable=1), order(staging, "m", "rollback")
        assert (answer(production), answer(staging)) == (11, 10)
    with serving("up", repository, own, **state) as production:
        assert answer(production) == 11 and "was rolled back on this machine, but" in production.log
    with serving("up", repository, **state) as with_nothing_stored:
        assert answer(with_nothing_stored) == 10

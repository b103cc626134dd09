"""Rollouts, pushes and unloads, while workers and Redis come and go."""

import asyncio
import contextlib
import time

import pytest

from inferbus.bus.nats.link import Link
from inferbus.registry import orders
from inferbus.registry.backup import backing_up
from inferbus.registry.records import WorkerRecord
from inferbus.registry.redis import RedisRegistry
from inferbus.registry.rollouts import PREFIX, Rollout
from inferbus.registry.stamps import SILENT_AFTER_S
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus_gateway.fleet.rollouts import Command, Rollouts
from inferbus_workers.fleet.view import FleetView
from kit.fleet import Fleet
from kit.processes import PATIENCE_S, eventually, free_port
from kit.repository import BATCHED, MODELS, add_model, parameter
from kit.server import json_request

PUPPET = (MODELS / "puppet.py").read_text()
TRYING = Rollout(phase="trying", stable=1, candidate=2)


def gated(gate):
    """A model that loads only while the gate is open, and never on an unfit host."""
    wait = f"Path('{gate}.entered').touch()\nwhile not Path('{gate}').exists():\n    time.sleep(0.01)\n"
    return {"model.py": f"{PUPPET}assert 'UNFIT' not in os.environ\n{wait}"}


def state_of(gateway, name):
    return next(model["state"] for model in gateway.get("/v2/fleet").json["models"] if model["name"] == name)


def test_a_rollout_of_a_pushed_model_outlasts_scaling_to_zero(repository, tmp_path, threads):
    def roll_out(action, **fields):
        answer = gateway.post("/v2/repository/models/m/rollout", {"action": action, **fields})
        assert answer.status == 200, answer.body

    (gate := tmp_path / "open").touch()
    add_model(repository, "m", f'backend: "python"\n{BATCHED}', gated(gate))
    with Fleet(tmp_path) as fleet, fleet.gateway("--min-workers=0") as gateway:
        with fleet.worker() as worker:
            worker.wait_for_log("the worker is ready")
            fleet.models("push", repository)
            roll_out("hold")
            fleet.models("push", add_model(repository, "m", files=gated(gate), versions=[2]))
            assert fleet.y("m") == 1
            roll_out("start", version=2, trial={"percent": 100})
            with fleet.worker(UNFIT="1") as unfit:
                unfit.wait_for_log("the worker is ready")
                assert "cannot load model 'm'" in unfit.log
            assert fleet.y("m") == 2
        eventually(lambda: state_of(gateway, "m") == "scaled to zero")
        roll_out("rollback")
        gate.unlink(), (entered := gate.with_suffix(".entered")).unlink()
        early = threads.submit(fleet.y, "m")
        with fleet.worker():
            eventually(lambda: entered.exists() and gateway.get("/v2/fleet").json["workers"])
            assert state_of(gateway, "m") == "scaled to zero"
            late = threads.submit(fleet.y, "m")
            eventually(lambda: late.done() or gateway.metric("inferbus_queue_depth", model="m") == 2)
            gate.touch()
            assert (early.result(), late.result()) == (1, 1)


def test_a_request_that_wakes_a_model_is_answered_though_it_is_unloaded_and_its_worker_stops(
    repository, tmp_path, threads
):
    config = f'backend: "python"\n{BATCHED}{parameter("inferbus.load", "on_demand")}'
    add_model(repository, "m", config, gated(gate := tmp_path / "open"))
    flags = f"--model-repository={repository}", "--model-control-mode=explicit", "--load-model=m"
    with Fleet(tmp_path) as fleet, fleet.worker(*flags, "--exit-timeout-secs=60") as worker, fleet.gateway() as gateway:
        asked = threads.submit(gateway.post, "/v2/models/m/infer", json_request(1))
        eventually(gate.with_suffix(".entered").exists)
        assert gateway.post("/v2/repository/models/m/unload").status == 200
        stopped = threads.submit(worker.stop)
        time.sleep(0.5)  # in which a worker that did not wait would give the request up
        gate.touch()
        assert (asked.result().status, stopped.result()) == (200, 0)


async def test_a_worker_that_is_loading_a_version_when_it_is_rolled_back_never_serves_it(repository, tmp_path):
    add_model(repository, "m", f'backend: "python"\n{BATCHED}', gated(gate := tmp_path / "open"), versions=[1, 2])
    with Fleet(tmp_path) as fleet, fleet.worker(f"--model-repository={repository}") as worker:
        eventually(gate.with_suffix(".entered").exists)
        operator = RedisRegistry(fleet.redis.url)
        await operator.put_order(PREFIX + "m", TRYING.ended("rolled back", 2).model_dump_json())
        await operator.close()
        await asyncio.sleep(0.5)  # for the worker to hear of it
        gate.touch()
        assert worker.wait_for_log(r"loaded model 'm', version (.*)\n")[1] == "1"


@pytest.fixture
async def registries(redis):
    """Neither follows Redis, so each has the stale copy of one that was cut off."""
    first, second = RedisRegistry(redis.url), RedisRegistry(redis.url)
    await first.put_order(PREFIX + "m", TRYING.model_dump_json())
    await second.refresh()
    yield first, second
    await first.close(), await second.close()


async def test_a_worker_that_was_cut_off_does_not_roll_back_what_the_operator_has_done_since(registries):
    operator, worker = registries
    await operator.put_order(PREFIX + "m", (held := Rollout(phase="held", stable=3)).model_dump_json())
    (view := FleetView(worker, "w")).roll_back("m", TRYING, 2, "it failed")
    await orders.wait_for_workers(
        operator, "m", lambda: view.rollout("m").revision == worker.catalog.rollout("m").revision
    )
    assert view.rollout("m") == held


async def test_a_rollback_while_redis_is_away_outlasts_the_worker_that_made_it(redis, nats):
    @contextlib.asynccontextmanager
    async def process():
        registry, link = RedisRegistry(redis.url), Link(nats.url)
        link.start()
        async with backing_up(registry, link, link):
            yield registry
        await link.close(), await registry.close()

    def phase_in(registry):
        return (rollout := registry.catalog.rollout("m")) and rollout.phase

    async with process() as finder:
        await finder.put_order(PREFIX + "m", TRYING.model_dump_json())
        redis.stop()
        FleetView(finder, "w").roll_back("m", TRYING, 2, "it failed")
        async with process() as other:
            other.contact.read_at -= SILENT_AFTER_S
            await tasks.poll_until(lambda: phase_in(other) == "rolled back", PATIENCE_S)
    async with process() as successor:
        await tasks.poll_until(lambda: not successor.contact.in_doubt, PATIENCE_S)
        assert phase_in(successor) == "rolled back"


async def test_a_command_does_not_undo_a_rollback_that_its_gateway_has_yet_to_hear_of(registries):
    worker, gateway = registries
    await worker.put_order(PREFIX + "m", TRYING.ended("rolled back", 2, "it failed").model_dump_json())
    with pytest.raises(InferError, match="rolled back: it failed"):
        await Rollouts(gateway).apply("m", Command(action="set", trial={"percent": 50}))


async def test_a_load_that_fails_puts_back_an_order_that_its_gateway_has_yet_to_hear_of(registries):
    first, second = registries
    await first.announce(WorkerRecord(id="w", host="h", takes_orders=True))
    await second.refresh()
    await first.put_order(key := orders.MODEL_PREFIX + "m", unload := '{"load": false}')
    await first.leave("w")
    with pytest.raises(InferError, match="no worker"):
        await orders.load_model(second, "m")
    assert second.catalog.orders[key] == unload


async def test_a_command_stops_waiting_for_the_workers_when_redis_stays_away(monkeypatch):
    monkeypatch.setattr(orders, "AWAY_PATIENCE_S", 0)
    registry = RedisRegistry(f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(InferError, match=r"cannot use Redis.*inferbus status"):
        await orders.wait_for_workers(registry, "m", lambda: False)
    await registry.close()

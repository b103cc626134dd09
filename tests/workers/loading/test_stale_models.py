import time
from types import SimpleNamespace

import pytest

from inferbus.registry.memory import MemoryRegistry
from inferbus.registry.records import ModelOrder, Outcome, WorkerRecord
from inferbus.registry.stamps import ABSENT_AFTER_S
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.view import FleetView
from inferbus_workers.loading.stale_models import StaleModelGuard
from inferbus_workers.loading.steps import EnsembleSteps

LOAD = ModelOrder(load=True, revision="second").model_dump_json()


@pytest.fixture
def worker():
    """It has a model and an ensemble around it, and has carried out no order."""
    view = FleetView(registry := MemoryRegistry(), "me")
    models = {name: Model(name, None, view, None) for name in ("m", "around", "other")}
    models["m"].versions[1] = object()
    steps = EnsembleSteps(models, view, True, lambda: None)
    steps.note("around", ["m"])
    applied = set()
    stale_models = StaleModelGuard(
        models, view, steps, lambda name: registry.catalog.orders.get(f"model:{name}"), applied.__contains__
    )
    registry.contact.read_at = time.monotonic()

    def paused():
        stale_models.check()
        return {name for name, model in models.items() if model.paused}

    assert not paused()
    return SimpleNamespace(registry=registry, contact=registry.contact, applied=applied, paused=paused)


async def test_a_worker_that_hears_of_an_order_in_time_serves_on_even_if_redis_then_goes(worker):
    await worker.registry.put_order("model:m", LOAD)
    assert not worker.paused()
    worker.contact.read_at -= 2 * ABSENT_AFTER_S
    assert not worker.paused()
    worker.contact.read_at = time.monotonic()
    assert not worker.paused()


async def test_a_worker_that_hears_of_an_order_late_pauses_that_model_until_it_has_applied_it(worker):
    worker.contact.is_late = True
    await worker.registry.put_order("model:m", LOAD)
    assert worker.paused() == worker.paused() == {"m", "around"}
    worker.applied.add("m")
    assert not worker.paused()


async def test_a_worker_that_returns_in_the_middle_of_a_load_leaves_the_model_to_those_that_are_done(worker):
    await worker.registry.put_order("model:m", LOAD)
    await worker.registry.announce(WorkerRecord(id="peer", host="h", outcomes={"m": Outcome(revision="second")}))
    assert not worker.paused()
    worker.contact.read_at += 2 * ABSENT_AFTER_S
    assert worker.paused() == {"m", "around"}

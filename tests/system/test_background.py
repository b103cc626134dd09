"""Background requests through a whole worker: they yield to live ones, in ensembles and BLS calls too."""

import asyncio

import pytest

from inferbus.bus.memory import MemoryBus
from inferbus.caller import Caller
from inferbus.protocol.arrays import from_array, to_array
from inferbus.protocol.messages import Request
from inferbus.registry.memory import MemoryRegistry
from inferbus.transfer.pool import Pool
from inferbus_cli.launch.build_worker import new_worker
from inferbus_cli.settings.server import ModelSettings
from kit.repository import BATCHED, add_ensemble, add_python, parameter, step
from kit.server import floats


@pytest.fixture
async def call(repository):
    add_python(repository, "echo", config=BATCHED + parameter("inferbus.background.min_share", 0))
    add_python(repository, "forward", "delegate", config="")
    add_ensemble(repository, "chain", step("echo", {"X": "X"}, {"Y": "Y"}))
    worker = new_worker(ModelSettings(model_repository=[str(repository)]), bus := MemoryBus(), MemoryRegistry(), Pool())
    await worker.start(None, exit_on_error=True)

    def call(model, background=False, **orders):
        request = Request(model, [from_array("X", floats([1]))], parameters=orders, background=background)
        return asyncio.ensure_future(Caller(bus).wait_for(request))

    call.bus = bus
    yield call
    await worker.stop(1)


async def test_a_live_request_passes_every_background_one_that_waits(call, gate):
    counted = {"do": "count runs", "target": "echo"}
    running = call("echo", **gate.parameters)
    await asyncio.to_thread(gate.wait_until, "entered")
    waiting = [call(model, background=True, **counted) for model in ("echo", "chain", "forward")]
    while not await call.bus.backlog("echo"):  # the call from the model is the last of the three to arrive
        await asyncio.sleep(0.01)
    live = [call("echo", **counted) for _ in range(2)]
    await asyncio.sleep(0)
    gate.open()
    await running
    turns = [to_array((await each).outputs[0]).item() for each in live + waiting]
    assert turns[0] == 2 and sorted(turns) == [2, 3, 4, 5, 6]

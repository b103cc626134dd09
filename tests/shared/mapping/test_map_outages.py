"""No row of a map or a job fails because the fleet could not take it for a while."""

import pytest

from inferbus.bus.base import no_worker, not_queued, queue_full
from inferbus.bus.memory import MemoryBus
from inferbus.caller import Caller
from inferbus.description import Description, Port
from inferbus.mapping import mapper
from inferbus.mapping.feeding import feed_async
from inferbus.mapping.options import MapOptions
from inferbus.protocol.messages import Reply
from inferbus.system.errors import Code, InferError

MODEL = Description("m", 8, (Port("X", "FP32", (1,)),), (Port("X", "FP32", (1,)),), version=1)


@pytest.mark.parametrize(
    "outage", [no_worker("step"), queue_full("step"), not_queued("step", "insufficient resources")]
)
@pytest.mark.parametrize("code", [Code.UNAVAILABLE, Code.INTERNAL], ids=["in an ensemble", "raised after BLS"])
async def test_rows_outlast_an_outage_behind_a_model_that_is_itself_up(monkeypatch, outage, code):
    monkeypatch.setattr(mapper, "FIRST_PAUSE_S", 0)
    failures = iter([Reply.failure(InferError(code, f"in 'm': {outage}"))] * 10 * mapper.MAX_STRIKES)

    def answer(delivery):
        inputs = delivery.request.inputs
        delivery.respond(next(failures, Reply(inputs, 1)) if inputs else MODEL.as_reply())

    await (bus := MemoryBus()).consume("m", 8, answer)
    results = feed_async(lambda: mapper.Mapper.open(Caller(bus), "m", MapOptions()), [1, 2])
    assert [each.error or each.outputs["X"].item() async for each in results] == [1, 2]

import asyncio
import logging

import pytest

from inferbus.registry import audit
from inferbus.registry.memory import MemoryRegistry
from inferbus.registry.redis import RedisRegistry
from inferbus.system.errors import Code, InferError
from kit.processes import free_port

ACTOR = audit.Actor("ci", "10.0.0.7")


@pytest.fixture(params=["memory", "redis"])
async def registry(request):
    registry = MemoryRegistry() if request.param == "memory" else RedisRegistry(request.getfixturevalue("redis").url)
    yield registry
    await registry.close()


async def test_a_block_is_recorded_as_it_ends(registry):
    async with audit.recording(registry, ACTOR, "model.load", "m"):
        pass
    errors = [InferError(Code.PERMISSION_DENIED, "no"), OSError("redis://:hunter2@h"), asyncio.CancelledError()]
    for error in errors:
        with pytest.raises(type(error)):
            async with audit.recording(registry, ACTOR, "model.load", "m"):
                raise error
    records = await audit.read(registry)
    assert {(r.format, r.who, r.source, r.action, r.target) for r in records} == {(1, *ACTOR, "model.load", "m")}
    assert [(r.outcome, r.detail) for r in records] == [
        ("done", ""),
        ("refused", "no"),
        ("failed", "redis://***@h"),
        ("interrupted", ""),
    ]


async def test_a_flood_of_refusals_and_registrations_is_bounded_and_pushes_no_change_out(registry, monkeypatch):
    monkeypatch.setattr(audit, "KEPT", 3)
    await audit.record(registry, ACTOR, "model.unload", "m" * 10_000)
    for number in range(10):
        await audit.record(registry, ACTOR, "model.load", str(number), "refused")
        await audit.record(registry, ACTOR, "shared_memory.register", str(number))
    assert [record.target for record in await audit.read(registry)] == ["m" * audit.MAX_FIELD_CHARS, *"778899"]


async def test_with_redis_down_the_action_goes_on_and_the_log_has_it(caplog):
    registry = RedisRegistry(f"redis://127.0.0.1:{free_port()}")
    await audit.record(registry, ACTOR, "model.load", "m")
    await registry.close()
    line, warning = caplog.records
    assert line.audit["target"] == "m" and warning.levelno == logging.WARNING

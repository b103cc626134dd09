"""The nats-server of `inferbus up` on a disk that fills. A limit on its files' sizes makes its writes fail."""

import asyncio
import contextlib
import resource
from types import SimpleNamespace

import psutil
import pytest

from inferbus.bus.nats import NatsBus
from inferbus.caller import Caller
from inferbus.jobs import storage, subjects
from inferbus.protocol.messages import Reply, Request
from inferbus.system.errors import InferError
from inferbus.transfer.pool import Pool
from inferbus_cli.launch import nats_store
from inferbus_cli.launch.connect import serving_jobs
from inferbus_cli.launch.local_brokers import prepare_brokers
from inferbus_cli.launch.supervisor import Supervisor
from inferbus_cli.settings.server import UpSettings
from kit.processes import free_port

SUBJECT = subjects.data("job", "part")


async def insist(call):
    while True:
        with contextlib.suppress(InferError):
            return await call()
        await asyncio.sleep(0.05)


async def test_requests_go_on_what_is_stored_stays_readable_and_writes_resume_with_room(tmp_path, monkeypatch):
    disk = SimpleNamespace(free=2**30)
    monkeypatch.setattr(nats_store, "shutil", SimpleNamespace(disk_usage=lambda _path: disk))
    monkeypatch.setattr(nats_store, "LOOK_EVERY_S", 0.1)
    monkeypatch.setattr(nats_store, "PATIENCE_S", 0.5)
    settings = UpSettings(model_repository=[str(tmp_path)], nats_port=free_port(), redis_port=free_port())
    nats, _ = prepare_brokers(settings, tmp_path, None)
    async with Supervisor(asyncio.Event()).running([nats.program], 10), contextlib.AsyncExitStack() as stack:
        await nats.wait_until_listening()
        await (bus := NatsBus(nats.url, Pool())).connect()
        stack.push_async_callback(bus.close)
        await bus.consume("m", 1, lambda delivery: delivery.respond(Reply([], 1)))
        jobs = (await stack.enter_async_context(serving_jobs(bus))).storage
        assert jobs.link is not bus.link
        await jobs.ensure_streams()
        revision = await jobs.put(SUBJECT, "kept", None)

        disk.free = 0
        (server,) = (each for each in psutil.Process().children() if str(tmp_path / "nats.conf") in each.cmdline())
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        writing = asyncio.ensure_future(jobs.put(subjects.data("job", "large"), bytes(200_000), None))
        assert (await Caller(bus).wait_for(Request("m", []))).error is None
        with pytest.raises(InferError):
            await writing
        assert await insist(lambda: jobs.get(subjects.DATA, SUBJECT, str)) == ("kept", revision)
        if not server.is_running():  # later releases of NATS need no restart, and their limit on files stays
            with pytest.raises(storage.FullError):
                await jobs.put(SUBJECT, "too soon", revision)

        disk.free = 2**30
        assert await insist(lambda: jobs.put(SUBJECT, "later", None)) > revision
        assert (await Caller(bus).wait_for(Request("m", []))).error is None


@pytest.mark.parametrize(("free", "limit"), [(0, 1), (2**30, 1000 + 3 * 2**28)])
def test_the_limit_counts_what_is_already_stored_and_is_never_zero(tmp_path, monkeypatch, free, limit):
    monkeypatch.setattr(nats_store, "shutil", SimpleNamespace(disk_usage=lambda _path: SimpleNamespace(free=free)))
    (tmp_path / "block").write_bytes(bytes(1000))
    assert nats_store.NatsStore(tmp_path, "", False).variables() == {nats_store.LIMIT_VARIABLE: str(limit)}

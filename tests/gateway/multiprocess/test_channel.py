"""Between a coordinator and its gateway processes, over real sockets."""

import asyncio
import os
import socket

import pytest

from inferbus.system.errors import Code, InferError
from inferbus_gateway.core.registrations import SYSTEM, Registration
from inferbus_gateway.metrics.process_stats import ProcessStats
from inferbus_gateway.multiprocess import coordinator
from inferbus_gateway.multiprocess import messages as says
from inferbus_gateway.multiprocess.channel import KIND, Channel, ClosedError
from kit.processes import Process


async def ignore(_message, _file):
    return None


def started(end, handle=ignore):
    (channel := Channel(end)).start(handle)
    return channel


async def joined(group, handle=ignore, pid=0):
    await (channel := started(group.new_channel(), handle)).ask(says.Join(pid))
    return channel


async def test_a_message_larger_than_the_sockets_buffer_arrives_whole_with_its_file():
    async def count(message, file):
        return says.Answer(ProcessStats({(message.name, file.read().decode(), ""): 1}))

    ours, theirs = socket.socketpair(type=KIND)
    asker, answerer = started(ours), started(theirs, count)
    os.pwrite(file := os.memfd_create("test"), b"content", 0)
    answer = await asker.ask(says.DropRegions("", name := os.urandom(2**20).hex(), SYSTEM), file)
    assert answer.stats.usage == {(name, "content", ""): 1}
    os.close(file)
    answerer.close()
    with pytest.raises(ClosedError):
        await asker.ask(says.Report())


async def test_a_region_that_one_member_refuses_is_taken_from_the_others():
    heard = []

    async def note(message, _file):
        heard.append(type(message))

    async def refuse(_message, _file):
        raise InferError(Code.UNAVAILABLE, "no room")

    group = coordinator.GatewayCoordinator(2, None, asyncio.Event())
    processs = [await joined(group, note), await joined(group, refuse)]
    with pytest.raises(InferError, match="no room"):
        await processs[0].ask(says.AddRegion("", Registration(SYSTEM, "r", 1)))
    processs.append(await joined(group, note))
    assert heard == [says.AddRegion, says.DropRegions]
    for process in processs:
        process.close()
    await group.close()


async def test_a_silent_member_is_killed_and_holds_up_no_change(monkeypatch, tmp_path):
    monkeypatch.setattr(coordinator, "HUNG_S", 0)
    group = coordinator.GatewayCoordinator(2, None, asyncio.Event())
    with Process(["sleep", "600"], tmp_path / "log") as hung:
        await joined(group, lambda *_: asyncio.Event().wait(), hung.child.pid)
        watching, other = asyncio.create_task(group.keep_watch()), await joined(group)
        await other.ask(says.Refresh())
        assert (hung.child.wait(), len(group.targets())) == (-9, 1)
    watching.cancel()
    other.close()
    await group.close()

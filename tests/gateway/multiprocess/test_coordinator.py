import asyncio
from contextlib import ExitStack

from inferbus_gateway.multiprocess import messages as says
from inferbus_gateway.multiprocess.coordinator import GatewayCoordinator


async def test_a_process_that_is_not_ready_gets_connections_only_when_none_is():
    hub = GatewayCoordinator(2, None, asyncio.Event())
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(hub.new_channel())
        old, new = hub._members
        for member, problem in ((old, ""), (new, "no Redis")):
            stack.callback(member.channel.close)
            member.joined, member.status = True, says.Status(started=True, problem=problem)
        assert hub.takers() == [old.channel]
        old.status.problem = "no NATS"
        assert hub.takers() == [old.channel, new.channel]

import asyncio
from contextlib import ExitStack

from inferbus_gateway.multiprocess import messages as says
from inferbus_gateway.multiprocess.coordinator import GatewayCoordinator


async def test_a_process_that_is_not_ready_gets_connections_only_when_none_is():
    coordinator = GatewayCoordinator(2, None, asyncio.Event())
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(coordinator.new_channel())
        old, new = coordinator._processs
        for process, problem in ((old, ""), (new, "no Redis")):
            stack.callback(process.channel.close)
            process.joined, process.status = True, says.Status(started=True, problem=problem)
        assert coordinator.targets() == [old.channel]
        old.status.problem = "no NATS"
        assert coordinator.targets() == [old.channel, new.channel]

"""Owns a group's ports, and hands their connections to its processes in turn.

With SO_REUSEPORT the kernel would go by hash. A few gRPC connections would then fall unevenly, those of a dead process
would wait for it, and any other server of the same user could join the port.
"""

import asyncio
import itertools
import logging
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager

from inferbus.system import tasks
from inferbus_gateway.multiprocess.channel import Channel
from inferbus_gateway.multiprocess.messages import Connection
from inferbus_gateway.ports import Address, listen

log = logging.getLogger(__name__)

NO_TARGET_PAUSE_S = 0.01
FAILED_PAUSE_S = 1

Targets = Callable[[], Sequence[Channel]]


@asynccontextmanager
async def accepting(wanted: Mapping[str, Address], targets: Targets) -> AsyncIterator[dict[str, Address]]:
    """Gives the addresses as they are, by protocol. While there is no target, connections wait in the kernel."""
    with ExitStack() as stack:
        addresses, listeners = {}, []
        for protocol, address in wanted.items():
            server, addresses[protocol] = await listen(protocol, address, asyncio.Protocol)
            listeners += [(protocol, stack.enter_context(each.dup())) for each in server.sockets]
            server.close()
        loops = [tasks.spawn(_hand_out(protocol, listener, targets)) for protocol, listener in listeners]
        try:
            yield addresses
        finally:
            await tasks.end_loops(*loops)


async def _hand_out(protocol: str, listener: socket.socket, targets: Targets) -> None:
    listener.setblocking(False)
    # One process answers all scrapes, since summaries and the CPU's use are reckoned from the last one.
    for turn in itertools.count(step=0 if protocol == "metrics" else 1):
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            with connection:
                while not (channels := targets()):
                    await asyncio.sleep(NO_TARGET_PAUSE_S)
                channels[turn % len(channels)].tell(Connection(protocol), connection.fileno())
        except ConnectionError:  # the client has left already
            pass
        except OSError as error:
            log.error("cannot accept a connection: %s", error.strerror)
            await asyncio.sleep(FAILED_PAUSE_S)

"""The addresses that a gateway listens on."""

import asyncio
import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from inferbus.system.errors import SetupError
from inferbus.system.urls import host_and_port


class Address(NamedTuple):
    host: str
    port: int
    reused: bool = False  # other servers may listen on it too

    def __str__(self) -> str:
        return host_and_port(self.host, self.port)


async def listen(
    protocol: str, address: Address, connect: Callable[[], asyncio.BaseProtocol], **options: Any
) -> tuple[asyncio.Server, Address]:
    """Also gives the address as it is, for a port of 0."""
    try:
        server = await asyncio.get_running_loop().create_server(
            connect, address.host, address.port, backlog=socket.SOMAXCONN, reuse_port=address.reused, **options
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SetupError(
            f"cannot listen on {address}: {cause}; choose another --{protocol}-port or --{protocol}-address"
        ) from None
    return server, address._replace(port=server.sockets[0].getsockname()[1])

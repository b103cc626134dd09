"""A connection to NATS as a command would make it, with nothing of the bus on top."""

from contextlib import asynccontextmanager

from inferbus.bus.nats.link import Link
from inferbus_cli.launch.connect import nats_url


@asynccontextmanager
async def connected_link(settings):
    link = Link(nats_url(settings))
    await link.connect()
    link.start()
    try:
        await link.wait_until_connected()
        yield link
    finally:
        await link.close()

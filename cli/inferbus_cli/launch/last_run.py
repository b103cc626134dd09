"""Readies the brokers of a data folder for a new run of `inferbus up`.

It is a program of its own, so that `up` does not hold the clients of NATS and Redis in memory for as long as it runs.
Its arguments name the steps, and its variables the brokers.
"""

import argparse
import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable

from inferbus.bus.nats.key_mark import NatsKeyMark
from inferbus.registry import orders, scripts
from inferbus.system.errors import InferError
from inferbus.tracing.settings import PREFIX as TRACE_PREFIX
from inferbus_cli.launch.connect import connected_bus, connected_registry

RETRY_S = 0.1
REPORT_EVERY = 100  # attempts

_OF_ONE_RUN = ("workers", "revisions", "leases", "totals", "waiting", "sequences", "metrics")


async def forget_workers() -> None:
    """The leases of workers that were killed a moment ago would make the new gateway ready too soon."""
    async with connected_registry(argparse.Namespace()) as registry:
        keys = [key for key in scripts.KEYS if key.rpartition(":")[2] in _OF_ONE_RUN]
        await registry.run("redis.call('DEL', unpack(KEYS))", keys=keys)


async def forget_settings() -> None:
    """As in Triton, the flags decide again what is loaded, logged and traced."""
    async with connected_registry(argparse.Namespace()) as registry:
        for key in list(registry.catalog.orders):
            if key.startswith(orders.MODEL_PREFIX):
                await orders.withdraw(registry, key.removeprefix(orders.MODEL_PREFIX))
            elif key == orders.LOG or key.startswith(TRACE_PREFIX):
                await registry.put_order(key, None)


async def require_keys() -> None:
    async with connected_bus(argparse.Namespace()) as bus:
        await NatsKeyMark(bus.link).set()


async def _until_done(step: Callable[[], Awaitable[None]]) -> None:
    attempts = 0
    while True:
        try:
            return await step()
        except InferError as error:  # the broker may still be reading its files
            if (attempts := attempts + 1) % REPORT_EVERY == 0:
                logging.getLogger(__name__).warning("`inferbus up` is waiting for its brokers: %s", error)
            await asyncio.sleep(RETRY_S)


if __name__ == "__main__":
    steps = {step.__name__: step for step in (forget_workers, forget_settings, require_keys)}
    for name in sys.argv[1:]:
        asyncio.run(_until_done(steps[name]))

"""Readies the brokers of a data folder for a new run of `inferbus up`.

It is a program of its own, so that `up` does not hold the clients of NATS and Redis in memory for as long as it runs.
Its argument is a JSON object of the steps with their arguments, and its variables name the brokers.
"""

import argparse
import asyncio
import functools
import json
import logging
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

from inferbus.bus.nats.key_mark import NatsKeyMark
from inferbus.registry import orders, rollouts, scripts
from inferbus.registry.records import ModelOrder
from inferbus.system.errors import InferError, SetupError, quoted
from inferbus.tracing.settings import PREFIX as TRACE_PREFIX
from inferbus_cli.launch.connect import connected_bus, connected_registry
from inferbus_cli.launch.data_dir import DataDir

log = logging.getLogger(__name__)

RETRY_S = 0.1
REPORT_EVERY = 100  # attempts

_OF_ONE_RUN = ("workers", "revisions", "leases", "totals", "waiting", "sequences", "metrics")


async def forget_workers() -> None:
    """The leases of workers that were killed a moment ago would make the new gateway ready too soon."""
    async with connected_registry(argparse.Namespace()) as registry:
        keys = [key for key in scripts.KEYS if key.rpartition(":")[2] in _OF_ONE_RUN]
        await registry.run("redis.call('DEL', unpack(KEYS))", keys=keys)


async def forget_settings() -> None:
    """As in Triton, the flags decide again what is logged and traced."""
    async with connected_registry(argparse.Namespace()) as registry:
        for key in list(registry.catalog.orders):
            if key == orders.LOG or key.startswith(TRACE_PREFIX):
                await registry.put_order(key, None)


async def review_loads(flags_before: list[str], flags_now: list[str]) -> None:
    """Keep the loads and unloads of the last run, but for those that a change of --load-model overrules."""
    async with connected_registry(argparse.Namespace()) as registry:
        for key, text in list(registry.catalog.orders.items()):
            if not key.startswith(orders.MODEL_PREFIX):
                continue
            name, order = key.removeprefix(orders.MODEL_PREFIX), ModelOrder.model_validate_json(text)
            if is_overruled(name, order, set(flags_before), set(flags_now)):
                await orders.withdraw(registry, name)
            elif order.config or not order.load:
                state = "keeps the override that it was loaded with" if order.load else "stays unloaded"
                log.warning("model %s %s; a plain load serves the repository's again", quoted(name), state)


def is_overruled(name: str, order: ModelOrder, flags_before: set[str], flags_now: set[str]) -> bool:
    if not order.load:
        added = flags_now - flags_before
        return name in added or ("*" in added and name not in flags_before)
    # An override stays, as a push does. Flags need not name a model for it to serve, as a step of an ensemble.
    return not order.config and flags_now != flags_before


async def follow_rollbacks(folder: str, has_own_state: bool) -> None:
    """A cluster without state of its own begins with the rollbacks that other servers have left."""
    from inferbus_cli.launch.kept_rollouts import report_followed, rollbacks_for

    async with connected_registry(argparse.Namespace()) as registry:
        for model, rollback in rollbacks_for(DataDir(Path(folder))).read().items():
            if not has_own_state and (key := rollouts.PREFIX + model) not in registry.stamped:
                await registry.put_order(key, rollback.model_dump_json())
            report_followed(model, rollback, registry.catalog.rollout(model))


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
                log.warning("`inferbus up` is waiting for its brokers: %s", error)
            await asyncio.sleep(RETRY_S)


if __name__ == "__main__":
    known: list[Callable[..., Awaitable[None]]]
    known = [forget_workers, forget_settings, review_loads, follow_rollbacks, require_keys]
    steps = {step.__name__: step for step in known}
    try:
        for name, arguments in json.loads(sys.argv[1]).items():
            asyncio.run(_until_done(functools.partial(steps[name], *arguments)))
    except SetupError as error:
        sys.exit(str(error))

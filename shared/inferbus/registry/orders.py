"""What is wanted of the fleet: models loaded or unloaded, and log settings. Workers say how that went."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import PurePosixPath

import msgspec

from inferbus.registry.base import Registry
from inferbus.registry.records import ModelOrder, ModelRecord, Outcome
from inferbus.system import logs, tasks
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus.transfer.packing import pack_in_steps

LOG = "log"
KEYS_REQUIRED = "keys-required"  # closes every gateway; workers put it back after a wipe, as any order
MODEL_PREFIX = "model:"
PUSHED, PUSH_TRIAL = "pushed", "pushed-trial"
MAX_CONFIG_CHARS = 2**20
PATIENCE_S = 3600  # a load may have to build an environment
AWAY_PATIENCE_S = 30  # without the registry, nothing can be heard of the workers
_TURN_LEASE_S = 10
_POLL_S = 0.01
_SETTLE_S = 3  # longer means that their repositories differ


async def load_model(registry: Registry, name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    """Returns once every worker that has the model serves it. `files` are named as in Triton: file:1/model.onnx."""
    if len(config) > MAX_CONFIG_CHARS:
        raise invalid(f"the config override has {len(config)} characters; the limit is {MAX_CONFIG_CHARS}")
    if files and not config:
        raise invalid("a load with files needs a config too")
    by_path = {_checked_path(key): data for key, data in (files or {}).items()}
    packed = await pack_in_steps(by_path, sum(map(len, by_path.values()))) if by_path else None
    await _place(registry, name, ModelOrder(load=True, config=config, has_files=bool(files)), packed)


async def unload_model(registry: Registry, name: str, with_dependents: bool = False) -> None:
    _check_mode(registry)
    if name in registry.catalog.models:
        await _place(registry, name, ModelOrder(load=False, with_dependents=with_dependents), None)


async def withdraw(registry: Registry, name: str) -> None:
    """Forget a model's last order."""
    if text := registry.catalog.orders.get(MODEL_PREFIX + name):
        await registry.put_order(MODEL_PREFIX + name, None)
        await registry.put_files(ModelOrder.model_validate_json(text).revision, b"")


async def is_free(registry: Registry, key: str) -> bool:
    """Whether nobody has that `turn` just now."""
    return await registry.claim(key, secrets.token_hex(8), 0.001)


async def read_files(registry: Registry, order: ModelOrder) -> dict[str, memoryview]:
    if not (packed := await registry.read_files(order.revision)):
        raise InferError(Code.UNAVAILABLE, "the files of this load are no longer in the registry; load it again")
    files = msgspec.msgpack.decode(packed, type=dict[str, memoryview])
    return {_checked_path(f"file:{key}"): data for key, data in files.items()}


def follow_log_settings(registry: Registry) -> None:
    """What has been changed at run time lies over this process's own flags."""
    from_flags = msgspec.to_builtins(logs.current)

    def update() -> None:
        changed = msgspec.json.decode(registry.catalog.orders.get(LOG, "{}"))
        logs.apply(msgspec.convert(from_flags | changed, logs.LogSettings))

    registry.on_change.append(update)


async def _place(registry: Registry, name: str, order: ModelOrder, files: bytes | memoryview | None) -> None:
    _check_mode(registry)
    if name.startswith(".") or not 0 < len(name.encode()) < 256 or "/" in name or "\0" in name:
        raise invalid(f"the model's name is {quoted(name)}; expected that of a folder in the repository")
    key = MODEL_PREFIX + name
    async with turn(registry, key):
        order.revision, order.placed_ns = secrets.token_hex(12), time.time_ns()
        await registry.refresh()  # the order that has just had its turn may be another gateway's
        earlier = registry.catalog.orders.get(key)
        try:
            if files:
                await registry.put_files(order.revision, files)
            await registry.put_order(key, order.model_dump_json())
            _raise_failure(name, await _outcomes(registry, name, order.revision))
            if order.load:
                await settled(registry, name)
        except InferError:
            with contextlib.suppress(InferError):
                await registry.put_order(key, earlier)  # or a worker that joins would load what is known to be broken
                await registry.put_files(order.revision, b"")
            raise
        if earlier:
            await registry.put_files(ModelOrder.model_validate_json(earlier).revision, b"")


async def settled(registry: Registry, name: str) -> None:
    """Wait for the workers, which have all loaded a model, to change over to its new versions together."""
    models = registry.catalog.models
    if name in models and models[name].declined:
        raise invalid(f"no worker can serve model {quoted(name)}: {models[name].declined}")
    await tasks.poll_until(lambda: not registry.catalog.models.get(name, ModelRecord()).settling, _SETTLE_S)


def _check_mode(registry: Registry) -> None:
    if not registry.catalog.workers:
        raise InferError(Code.UNAVAILABLE, "no worker is running; start one, then retry")
    if not any(worker.takes_orders for worker in registry.catalog.workers):
        raise invalid("loading and unloading on request needs --model-control-mode=explicit")


@contextlib.asynccontextmanager
async def turn(registry: Registry, key: str) -> AsyncIterator[None]:
    """One holder of a key at a time in the whole fleet, such as one order for a model."""
    holder = secrets.token_hex(8)

    async def keep() -> None:
        while True:
            await asyncio.sleep(_TURN_LEASE_S / 4)
            with contextlib.suppress(InferError):
                await registry.claim(key, holder, _TURN_LEASE_S)

    while not await registry.claim(key, holder, _TURN_LEASE_S):
        await asyncio.sleep(5 * _POLL_S)
    task = tasks.spawn(keep())
    try:
        yield
    finally:
        await tasks.end_loops(task)
        with contextlib.suppress(InferError):
            await registry.claim(key, holder, 0.001)


async def wait_for_workers(registry: Registry, name: str, are_done: Callable[[], bool]) -> None:
    """Raises `InferError` if they take too long with the model, or the registry stays away."""
    began_at = heard_at = time.monotonic()
    while True:
        await tasks.poll_until(are_done, 1)
        if are_done():
            return
        if time.monotonic() - began_at > PATIENCE_S:
            message = f"model {quoted(name)} is not done after {PATIENCE_S} s; see the workers' logs"
            raise InferError(Code.DEADLINE_EXCEEDED, message)
        try:
            await registry.refresh()
            heard_at = time.monotonic()
        except InferError as error:
            if time.monotonic() - heard_at > AWAY_PATIENCE_S:
                message = f"{error}; the workers may still act, so see `inferbus status` once it is back"
                raise InferError(error.code, message) from None


async def _outcomes(registry: Registry, name: str, revision: str) -> list[Outcome]:
    outcomes: list[Outcome] = []

    def are_all_in() -> bool:
        _check_mode(registry)
        if revision not in registry.catalog.orders.get(MODEL_PREFIX + name, ""):
            raise InferError(Code.UNAVAILABLE, f"the registry lost the order for model {quoted(name)}; retry")
        reported = [worker.outcomes.get(name) for worker in registry.catalog.workers if worker.takes_orders]
        outcomes[:] = [outcome for outcome in reported if outcome and outcome.revision == revision]
        return len(outcomes) == len(reported)

    await wait_for_workers(registry, name, are_all_in)
    return outcomes


def _raise_failure(name: str, outcomes: list[Outcome]) -> None:
    """Workers need not all have the same repository."""
    for outcome in [outcome for outcome in outcomes if outcome.found] or outcomes:
        if outcome.problem:
            raise invalid(f"cannot load model {quoted(name)}: {outcome.problem}")


def _checked_path(key: str) -> str:
    path = PurePosixPath(key.removeprefix("file:"))
    if not key.startswith("file:") or not path.parts or path.is_absolute() or ".." in path.parts or "\0" in key:
        raise invalid(f"the load has the parameter {quoted(key)}; expected config, or a file such as file:1/model.onnx")
    return str(path)

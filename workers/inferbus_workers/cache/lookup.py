"""Answers one model version's repeated requests from a store."""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable

from msgspec import Struct

from inferbus.bus.base import Bus
from inferbus.protocol import wire
from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import NO_PINS, PINS, PROTOCOL_PARAMETERS, TENANT, Parameters, Pins, Request
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import InferError
from inferbus_workers.cache.stores import Store

_KEY_PREFIX = b"inferbus:v1:cache:"
_THREAD_FROM_BYTES = 2**20
# A fast answer would tell one tenant what another has asked, and pins choose the versions of an ensemble's steps.
_UNKEYED = PROTOCOL_PARAMETERS - {TENANT, PINS}


class Entry(Struct, array_like=True):
    outputs: list[Tensor]
    parameters: Parameters | None = None
    called: Pins | None = None


class ResponseCache:
    def __init__(self, store: Store, bus: Bus, are_serving: Callable[[Pins], bool]) -> None:
        """An answer that took BLS calls lasts while the versions that answered those `are_serving`."""
        self._are_serving = are_serving
        self._store = store
        self._bus = bus

    async def key_of(self, identity: bytes, request: Request, outputs: tuple[str, ...]) -> bytes:
        """Everything that a model could answer by. Raises `InferError` if an input is lost."""
        request.inputs = await self._bus.fetch(request.inputs, tenant_in(request.parameters))
        given = request.parameters or {}
        inputs = sorted(request.inputs, key=lambda tensor: tensor.name)
        parameters = sorted(item for item in given.items() if item[0] not in _UNKEYED and item != (PINS, NO_PINS))
        described = [(tensor.name, tensor.datatype, tensor.shape, len(tensor.data)) for tensor in inputs]
        digest = hashlib.sha256(wire.pack((identity, described, outputs, parameters)))
        for tensor in inputs:
            if len(tensor.data) < _THREAD_FROM_BYTES:
                digest.update(tensor.view())
            else:
                await asyncio.to_thread(digest.update, tensor.view())
        return _KEY_PREFIX + digest.hexdigest().encode()

    async def find(self, key: bytes) -> Entry | None:
        with contextlib.suppress(wire.MalformedError):
            if stored := await self._store.get(key):
                entry = wire.unpack(stored, Entry)
                is_current = not entry.called or self._are_serving(entry.called)
                return entry if is_current and all(type(tensor.data) is bytes for tensor in entry.outputs) else None
        return None

    async def keep(self, key: bytes, outputs: list[Tensor], parameters: Parameters | None, called: Pins | None) -> None:
        if called and not self._are_serving(called):
            return
        if sum(len(tensor.data) for tensor in outputs) <= self._store.max_entry_bytes:
            with contextlib.suppress(InferError):
                await self._store.put(key, wire.pack(Entry(await self._bus.fetch(outputs), parameters, called)))

"""Leaves the audit records of the control actions that come through a gateway."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from inferbus.registry import audit
from inferbus.registry.base import Registry
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus_gateway.access.identity import ANYONE, NOBODY, Peer, Permission

MAX_STORING = 16  # refusals on their way to the registry; in a flood, the rest are only logged


class Auditor:
    def __init__(self, registry: Registry, after_action: Callable[[Permission], Awaitable[None]]) -> None:
        self._after_action = after_action  # succeeds, before its answer
        self._registry = registry
        self._storing = 0

    @asynccontextmanager
    async def recording(self, peer: Peer, permission: Permission, target: str, detail: str = "") -> AsyncIterator[None]:
        async with audit.recording(self._registry, _actor(peer), permission.action, target, detail):
            yield
        await self._after_action(permission)

    def note_refusal(self, peer: Peer, permission: Permission, target: str, error: InferError) -> None:
        if permission.action:
            tasks.spawn(self._record_refusal(_actor(peer), permission.action, target, error.message))

    async def _record_refusal(self, actor: audit.Actor, action: str, target: str, reason: str) -> None:
        self._storing += 1
        try:
            registry = self._registry if self._storing <= MAX_STORING else None
            await audit.record(registry, actor, action, target, "refused", reason)
        finally:
            self._storing -= 1


def _actor(peer: Peer) -> audit.Actor:
    return audit.Actor("" if peer.identity in (ANYONE, NOBODY) else peer.identity.name, peer.host)

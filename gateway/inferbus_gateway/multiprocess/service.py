"""The service of a member: what one process would keep to itself goes through the hub."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

from inferbus.protocol.messages import Request, sequence_of
from inferbus.system.errors import InferError
from inferbus_gateway.access.identity import Permission
from inferbus_gateway.core.regions import TenantRegions
from inferbus_gateway.core.registrations import Registration
from inferbus_gateway.core.service import OpenSequences, Service
from inferbus_gateway.multiprocess import messages as says
from inferbus_gateway.multiprocess.channel import Channel

_NOT_IN_REGISTRY = ("shared-memory", "inference")  # regions and jobs


class MemberService(Service):
    def __init__(self, coordinator: Channel, *arguments: Any) -> None:
        """`arguments` are those of a `Service`."""
        super().__init__(*arguments)
        self.all_started = False
        self._coordinator = coordinator
        self._sequences = _SharedSequences(coordinator, self._tell_if_draining)
        self.actions.regions = _SharedRegionBook(coordinator)
        self.auditor.after_action = self._refresh_all

    @property
    def started(self) -> bool:
        return self.all_started and super().started

    def status(self) -> says.Status:
        busy = self._draining and self._has_work()
        return says.Status(super().started, self._draining, next(self.why_not_ready(), ""), busy)

    def why_not_ready(self) -> Iterator[str]:
        yield from super().why_not_ready()
        if not self.all_started:
            yield "the gateway's other processes are starting"

    def forget_sequence(self, key: Hashable) -> None:
        OpenSequences.keep(self._sequences, key, 0)

    async def drain(self, timeout_s: float) -> None:
        """A sequence that is open at another member may go on here, so all stay until all have drained."""
        give_up_at, self._draining = time.monotonic() + timeout_s, True
        self._tell_if_draining()
        await super().drain(timeout_s)
        with contextlib.suppress(InferError, TimeoutError):
            await asyncio.wait_for(self._coordinator.ask(says.Drained()), give_up_at - time.monotonic())
        await super().drain(max(give_up_at - time.monotonic(), 0))

    def _continues_sequence(self, request: Request) -> bool:
        """It may have begun at any member. Its worker knows."""
        return sequence_of(request) is not None and not (request.parameters or {}).get("sequence_start")

    def _tell_if_draining(self) -> None:
        if self._draining:
            self._coordinator.tell(self.status())

    async def _refresh_all(self, permission: Permission) -> None:
        """So that the caller's next request finds the change, whichever member it comes to."""
        if permission.api not in _NOT_IN_REGISTRY:
            await self._coordinator.ask(says.Refresh())


class _SharedSequences(OpenSequences):
    def __init__(self, coordinator: Channel, on_step: Callable[[], None]) -> None:
        super().__init__(time.monotonic)
        self._coordinator = coordinator
        self._on_step = on_step

    def keep(self, key: Hashable, for_s: float) -> None:
        super().keep(key, for_s)
        if for_s:
            self._on_step()
        else:
            self._coordinator.tell(says.SequenceEnded(cast(says.SequenceKey, key)))


class _SharedRegionBook(TenantRegions):
    def __init__(self, coordinator: Channel) -> None:
        super().__init__()
        self._coordinator = coordinator

    async def register(self, tenant: str, asked: Registration) -> None:
        file = self.of(tenant).open(asked)
        await self._coordinator.ask(says.AddRegion(tenant, asked), file.fileno() if file else None)

    async def unregister(self, tenant: str, name: str, kind: str) -> None:
        await self._coordinator.ask(says.DropRegions(tenant, name, kind))

"""The service of a member: what one process would keep to itself goes through the hub."""

import asyncio
import contextlib
import time
from collections.abc import Hashable, Iterator
from typing import Any, cast

from inferbus.errors import InferError
from inferbus.messages import Request, sequence_of
from inferbus_gateway.group import messages as says
from inferbus_gateway.group.channel import Channel
from inferbus_gateway.open_sequences import OpenSequences
from inferbus_gateway.regions import RegionBook
from inferbus_gateway.registrations import Registration
from inferbus_gateway.service import Service


class MemberService(Service):
    def __init__(self, hub: Channel, *arguments: Any) -> None:
        """`arguments` are those of a `Service`."""
        super().__init__(*arguments)
        self.all_started = False
        self._hub = hub
        self._sequences = _SharedSequences(hub)
        self.actions.regions = _SharedRegionBook(hub)
        self.auditor.after_action = self._refresh_all

    @property
    def started(self) -> bool:
        return self.all_started and super().started

    def status(self) -> says.Status:
        return says.Status(super().started, self._draining, next(self.why_not_ready(), ""))

    def why_not_ready(self) -> Iterator[str]:
        yield from super().why_not_ready()
        if not self.all_started:
            yield "the gateway's other processes are starting"

    def forget_sequence(self, key: Hashable) -> None:
        OpenSequences.keep(self._sequences, key, 0)

    async def drain(self, timeout_s: float) -> None:
        """A sequence that is open at another member may go on here, so all stay until all have drained."""
        give_up_at, self._draining = time.monotonic() + timeout_s, True
        self._hub.tell(self.status())
        await super().drain(timeout_s)
        with contextlib.suppress(InferError, TimeoutError):
            await asyncio.wait_for(self._hub.ask(says.Drained()), give_up_at - time.monotonic())
        await super().drain(max(give_up_at - time.monotonic(), 0))

    def _continues_sequence(self, request: Request) -> bool:
        """It may have begun at any member. Its worker knows."""
        return sequence_of(request) is not None and not (request.parameters or {}).get("sequence_start")

    async def _refresh_all(self) -> None:
        """So that the caller's next request finds the change, whichever member it comes to."""
        await self._hub.ask(says.Refresh())


class _SharedSequences(OpenSequences):
    def __init__(self, hub: Channel) -> None:
        super().__init__(time.monotonic)
        self._hub = hub

    def keep(self, key: Hashable, for_s: float) -> None:
        super().keep(key, for_s)
        if not for_s:
            self._hub.tell(says.SequenceEnded(cast(says.SequenceKey, key)))


class _SharedRegionBook(RegionBook):
    def __init__(self, hub: Channel) -> None:
        super().__init__()
        self._hub = hub

    async def register(self, tenant: str, asked: Registration) -> None:
        file = self.of(tenant).open(asked)
        await self._hub.ask(says.AddRegion(tenant, asked), file.fileno() if file else None)

    async def unregister(self, tenant: str, name: str, kind: str) -> None:
        await self._hub.ask(says.DropRegions(tenant, name, kind))

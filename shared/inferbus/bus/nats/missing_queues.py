"""Before 2.10.26, NATS does not say "no responders" across accounts. So a producer that has no PubAck asks why."""

import asyncio
from collections.abc import Callable, Mapping

from inferbus.bus.nats import jetstream
from inferbus.bus.nats.link import Link
from inferbus.bus.nats.tickets import Message
from inferbus.system import tasks

PATIENCE_S = 0.05


class MissingQueues:
    def __init__(self, link: Link, unconfirmed: Mapping[str, Message], on_missing: Callable[[str], None]) -> None:
        self._link = link
        self._unconfirmed = unconfirmed
        self._on_missing = on_missing
        self._due: list[str] = []
        self._in_doubt = False
        self._asker: asyncio.Task[None] | None = None

    def expect(self, confirmation: str, in_doubt: bool) -> None:
        """Of a queue that may be made any moment, only an answer at once says whether the message found it."""
        self._in_doubt |= in_doubt
        self._due.append(confirmation)
        if self._asker is None or self._asker.done():
            self._asker = tasks.spawn(self._ask())

    async def close(self) -> None:
        if self._asker is not None:
            await tasks.end_loops(self._asker)

    async def _ask(self) -> None:
        while self._due:
            due, pause_s = self._due, 0 if self._in_doubt else PATIENCE_S
            self._due, self._in_doubt = [], False
            await asyncio.sleep(pause_s)
            for stream in {self._unconfirmed[each].queue.stream for each in due if each in self._unconfirmed}:
                if await jetstream.lacks_stream(self._link, stream):
                    for each in due:
                        if (message := self._unconfirmed.get(each)) and message.queue.stream == stream:
                            self._on_missing(each)

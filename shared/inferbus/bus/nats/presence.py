"""Finds the callers that have gone without cancelling: NATS says so when nobody listens on an inbox."""

import time
from collections.abc import Callable

from nats.aio.msg import Msg

from inferbus.bus.nats import subjects
from inferbus.bus.nats.link import Link
from inferbus.protocol import wire

GONE_S = 3  # of absence; less may be a caller that is reconnecting
_FORGET_S = 2.5


class Presence:
    def __init__(self, link: Link) -> None:
        self.on_gone: list[Callable[[str], None]] = []
        self.absent: dict[str, tuple[float, float]] = {}  # when each was first and last found missing
        self._link = link
        self._returns = subjects.private(link.id, "absent")

    async def start(self) -> None:
        await self._link.subscribe(f"{self._returns}.>", self._note_absent)

    def probe(self, sender: str) -> None:
        if sender in self.absent and time.monotonic() - self.absent[sender][1] > _FORGET_S:
            del self.absent[sender]
        self._link.post(subjects.inbox(sender), wire.pack_envelope(self._link.id, []), f"{self._returns}.{sender}")

    def _note_absent(self, status: Msg) -> None:
        sender, now = status.subject.removeprefix(f"{self._returns}."), time.monotonic()
        if sender not in self.absent:
            self.absent = {other: times for other, times in self.absent.items() if now - times[1] <= _FORGET_S}
        first, _ = self.absent.get(sender, (now, now))
        self.absent[sender] = first, now
        if now - first >= GONE_S:
            for callback in list(self.on_gone):
                callback(sender)

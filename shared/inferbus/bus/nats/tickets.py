"""What a caller remembers of the requests that it has sent."""

from typing import Protocol

from msgspec import Struct

from inferbus.bus.base import OnReply
from inferbus.bus.nats import subjects
from inferbus.bus.nats.exporter import Export
from inferbus.bus.nats.pacing import GroupSize


class Queue:
    """What this process knows of one model's queue."""

    def __init__(self, model: str, background: bool = False) -> None:
        self.model = model
        self.subject = subjects.requests(model, background)
        self.stream = subjects.stream(model, background)
        self.tickets: dict[int, Ticket] = {}
        self.unsent: dict[int, Ticket] = {}
        self.withdrawn: list[bytes] = []
        self.group_size = GroupSize()
        self.existed = False
        self.unserved_since: float | None = None


class Message:
    __slots__ = ("head", "maybe_stored", "numbers", "pub_ack", "queue", "sent_at", "vanished")

    def __init__(self, queue: Queue, numbers: list[int], head: bytes, sent_at: float, maybe_stored: bool) -> None:
        self.queue = queue
        self.numbers = numbers
        self.head = head
        self.vanished = False
        self.sent_at = sent_at
        self.maybe_stored = maybe_stored
        self.pub_ack = b""  # parsed only when it is needed


class Issuer(Protocol):
    def withdraw(self, ticket: "Ticket") -> None: ...

    def grant(self, ticket: "Ticket", taken: int) -> None: ...


class Ticket(Struct, eq=False):
    issuer: Issuer
    queue: Queue
    number: int
    entry: bytes
    export: Export | None
    on_reply: OnReply | None
    message: Message | None = None
    resent: bool = False  # a worker may have it already
    replies: int = 0
    sequence: str = ""  # the subject of its sequence's owner
    heard_at: float | None = None  # from the worker that holds it

    def cancel(self) -> None:
        self.issuer.withdraw(self)

    def grant(self, taken: int) -> None:
        self.issuer.grant(self, taken)

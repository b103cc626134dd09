"""What a caller remembers of the requests that it has sent."""

from collections.abc import Callable

from msgspec import Struct

from inferbus.bus.base import OnReply
from inferbus.bus.nats import subjects
from inferbus.bus.nats.lender import Loan
from inferbus.bus.nats.pacing import GroupSize


class Queue:
    """What this process knows of one model's queue."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.subject = subjects.requests(model)
        self.tickets: dict[int, Ticket] = {}
        self.unsent: dict[int, Ticket] = {}
        self.withdrawn: list[bytes] = []
        self.group_size = GroupSize()
        self.existed = False
        self.unserved_since: float | None = None


class Message:
    __slots__ = ("maybe_stored", "numbers", "pub_ack", "queue", "sent_at")

    def __init__(self, queue: Queue, numbers: list[int], sent_at: float, maybe_stored: bool) -> None:
        self.queue = queue
        self.numbers = numbers
        self.sent_at = sent_at
        self.maybe_stored = maybe_stored
        self.pub_ack = b""  # parsed only to cancel


class Ticket(Struct, eq=False):
    withdraw: "Callable[[Ticket], None]"
    queue: Queue
    number: int
    entry: bytes
    loan: Loan | None
    on_reply: OnReply | None
    message: Message | None = None
    resent: bool = False  # a worker may have it already
    replies: int = 0
    sequence: str = ""  # the subject of its sequence's owner
    heard_at: float | None = None  # from that owner, once the request has gone to it

    def cancel(self) -> None:
        self.withdraw(self)

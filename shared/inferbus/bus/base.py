"""What a bus promises. tests/shared/bus/test_bus.py holds both implementations to it."""

import asyncio
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError, quoted

MAX_QUEUED = 65536  # unanswered requests for one model
PIECE_BYTES = 4 * 2**20  # of a model's file in a `ContentStore`

OnReply = Callable[[Reply], None]

_OUTAGE = re.compile("no worker is serving model | is full; retry later, or add workers|NATS did not queue the request")


class Delivery:
    """A request in a worker's hands. It is held until `respond` is given a final reply, exactly once."""

    __slots__ = ("cancelled", "on_cancel", "on_credit", "queued_ns", "request")

    # Subclasses set these themselves, which saves a call on every request.
    request: Request
    cancelled: bool
    on_cancel: Callable[[], object] | None
    queued_ns: int  # its wait for a worker. Only for statistics, since it may come from two hosts' clocks
    on_credit: Callable[[int], object] | None  # see inferbus.protocol.flow

    def respond(self, reply: Reply) -> None:
        raise NotImplementedError

    @property
    def repeated(self) -> bool:
        """Whether some worker may have begun this request before."""
        return self.request.repeated

    def leave_window(self) -> None:
        """Make room for another request, though this one is not yet answered."""

    def claim_sequence(self, on_lost: Callable[[], None]) -> Callable[[], None]:
        """Have the later requests of its sequence come to this worker, until the result is called.

        After `on_lost`, some of them may have gone elsewhere.
        """
        return lambda: None

    def pass_credit(self, taken: int) -> None:
        if self.on_credit is not None:
            self.on_credit(taken)

    def mark_cancelled(self) -> None:
        self.cancelled = True
        on_cancel, self.on_cancel = self.on_cancel, None
        if on_cancel is not None:
            on_cancel()


class Relay(Delivery):
    """Stands in for another delivery, to see its replies on the way out."""

    __slots__ = ("_on_reply", "_original")

    def __init__(self, original: Delivery, on_reply: Callable[[Reply], None]) -> None:
        self.request, self.cancelled, self.on_cancel, self.on_credit = original.request, original.cancelled, None, None
        self.queued_ns = original.queued_ns
        self._original = original
        self._on_reply = on_reply
        original.on_cancel, original.on_credit = self.mark_cancelled, self.pass_credit

    def leave_window(self) -> None:
        self._original.leave_window()

    def claim_sequence(self, on_lost: Callable[[], None]) -> Callable[[], None]:
        return self._original.claim_sequence(on_lost)

    def respond(self, reply: Reply) -> None:
        if reply.final:
            self.on_cancel = self.on_credit = None
        self._on_reply(reply)


class Holdings:
    """How much one consumer has in hand."""

    __slots__ = ("_idle", "_on_room", "in_window", "unanswered")

    def __init__(self, on_room: Callable[[], None]) -> None:
        self.unanswered = self.in_window = 0
        self._on_room = on_room
        self._idle: asyncio.Event | None = None

    def take(self, unanswered: int, into_window: int) -> None:
        self.unanswered += unanswered
        self.in_window += into_window

    def release(self, answered: int, from_window: int) -> None:
        self.unanswered -= answered
        self.in_window -= from_window
        self._on_room()
        if self._idle is not None and not self.unanswered:
            self._idle.set()

    async def wait_until_idle(self) -> None:
        while self.unanswered:
            self._idle = asyncio.Event()
            await self._idle.wait()


class Depth(NamedTuple):
    """Through NATS these count messages, in which quick requests may travel together."""

    waiting: int = 0
    taken: int = 0  # by workers, and not yet answered
    oldest_s: float = 0


class Ticket(Protocol):
    def cancel(self) -> None:
        """Drop the request if it still waits, and tell its worker if not. Harmless after the reply."""

    def grant(self, taken: int) -> None:
        """Give a stream's worker credit."""


class Consumer(Protocol):
    def resize(self, window: int, takes_all_waiting: bool) -> None:
        """With `takes_all_waiting` it also takes, beyond its window, whatever no other consumer has room for."""

    async def drain(self) -> None:
        """Take no more requests, and wait until those taken are answered."""


class Bus(Protocol):
    sends_handles: bool  # in place of large tensors, which must then be fetched

    @property
    def connected(self) -> bool: ...

    def submit(self, request: Request, on_reply: OnReply) -> Ticket:
        """Queue a request, or raise `InferError`. `on_reply` is called until a reply is final, never from within this.

        The requests of one sequence reach one worker, in order.
        """

    async def consume(self, model: str, window: int, on_delivery: Callable[[Delivery], None]) -> Consumer:
        """Take a model's requests in order, holding about `window` at a time, and as many background ones."""

    def consumes(self, model: str) -> bool:
        """Whether this process takes the model's requests, and is not draining."""

    async def fetch(self, tensors: Sequence[Tensor], tenant: str | None = None) -> list[Tensor]:
        """Give the same tensors with their handles replaced by readable data, in memory that is `tenant`'s."""

    async def backlog(self, model: str) -> int:
        """How much waits for a model that no worker has taken."""

    async def depth(self, model: str) -> Depth:
        """Of the live and the background queue together."""

    async def close(self) -> None: ...


class ContentStore(Protocol):
    """Where a cluster keeps models' files, in pieces that are named by their SHA-256. Failures are `InferError`s."""

    async def put(self, data: bytes) -> str:
        """Gives the digest. Only one process may be putting or collecting."""

    async def has(self, digest: str) -> bool: ...

    async def get(self, digest: str) -> bytes: ...

    async def read_index(self) -> str:
        """The one object that is not named by its content. Empty if there is none."""

    async def write_index(self, text: str) -> None: ...

    async def keep_only(self, digests: Collection[str]) -> None:
        """Also clears what broken uploads have left."""

    async def close(self) -> None: ...


class KeyMark(Protocol):
    """Remembers that a cluster has had keys, even if its registry is wiped. Failures are `InferError`s."""

    @property
    def connected(self) -> bool: ...

    async def is_set(self) -> bool: ...

    async def set(self) -> None: ...


def unknown_model(model: str) -> InferError:
    return InferError(Code.NOT_FOUND, f"unknown model {quoted(model)}: no worker has loaded a model of that name")


def no_worker(model: str) -> InferError:
    return InferError(Code.UNAVAILABLE, f"no worker is serving model {quoted(model)}; start one, then retry")


def timed_out(request: Request) -> InferError:
    problem = f"model {quoted(request.model)} did not answer within {request.timeout_s:g} s"
    return InferError(Code.DEADLINE_EXCEEDED, f"{problem}; allow more time, or add workers")


def queue_full(model: str) -> InferError:
    return InferError(Code.UNAVAILABLE, f"the queue of model {quoted(model)} is full; retry later, or add workers")


def not_queued(model: str, reason: str) -> InferError:
    return InferError(Code.UNAVAILABLE, f"NATS did not queue the request for model {quoted(model)}: {reason}")


def is_outage(error: InferError) -> bool:
    """Whether it never reached a model. Ensembles and BLS calls pass on only the words, so these are what tells."""
    return _OUTAGE.search(error.message) is not None

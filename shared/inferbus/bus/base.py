"""What a bus promises. tests/test_bus.py holds both implementations to it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from inferbus.errors import Code, InferError, quoted
from inferbus.messages import Reply, Request
from inferbus.tensors import Tensor

MAX_QUEUED = 65536  # unanswered requests for one model

OnReply = Callable[[Reply], None]


class Delivery:
    """A request in a worker's hands. It takes up room in the window until `respond` is called, exactly once."""

    __slots__ = ("cancelled", "on_cancel", "request")

    # Subclasses set these themselves, which saves a call on every request.
    request: Request
    cancelled: bool
    on_cancel: Callable[[], object] | None

    def respond(self, reply: Reply) -> None:
        raise NotImplementedError

    def mark_cancelled(self) -> None:
        self.cancelled = True
        on_cancel, self.on_cancel = self.on_cancel, None
        if on_cancel is not None:
            on_cancel()


class Ticket(Protocol):
    def cancel(self) -> None:
        """Drop the request if it still waits, and tell its worker if not. Harmless after the reply."""


class Consumer(Protocol):
    async def drain(self) -> None:
        """Take no more requests, and wait until those taken are answered."""


class Bus(Protocol):
    @property
    def connected(self) -> bool: ...

    def submit(self, request: Request, on_reply: OnReply) -> Ticket:
        """Queue a request, or raise `InferError`. `on_reply` is called at most once, and never from within this."""

    async def consume(self, model: str, window: int, on_delivery: Callable[[Delivery], None]) -> Consumer:
        """Take a model's requests in order, holding about `window` at a time."""

    async def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Give the same tensors with their handles replaced by readable data."""

    async def backlog(self, model: str) -> int:
        """How much waits for a model that no worker has taken."""

    async def close(self) -> None: ...


def unknown_model(model: str) -> InferError:
    return InferError(Code.NOT_FOUND, f"unknown model {quoted(model)}: no worker has loaded a model of that name")


def no_worker(model: str) -> InferError:
    return InferError(Code.UNAVAILABLE, f"no worker is serving model {quoted(model)}; start one, then retry")


def queue_full(model: str) -> InferError:
    return InferError(Code.UNAVAILABLE, f"the queue of model {quoted(model)} is full; retry later, or add workers")

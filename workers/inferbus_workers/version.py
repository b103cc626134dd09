"""What every scheduler of a loaded model version has in common."""

import abc
import time

from inferbus.bus.base import Delivery
from inferbus.errors import Code, InferError, quoted
from inferbus.messages import Reply
from inferbus.protos import Message
from inferbus_workers.signature import Accepted, Signature
from inferbus_workers.statistics import Statistics

CANCELLED = InferError(Code.CANCELLED, "the caller has left")


class ServedVersion(abc.ABC):
    def __init__(self, number: int, config: Message, labels: dict[str, list[str]], statistics: Statistics) -> None:
        self.number = number
        self.config = config
        self.labels = labels
        self.statistics = statistics
        self.signature = Signature(config)
        self._decoupled: bool = config.model_transaction_policy.decoupled

    @property
    @abc.abstractmethod
    def window(self) -> int:
        """How many requests to hold at a time."""

    @property
    def waiting(self) -> int:
        """How many requests are held and not started."""
        return 0

    @property
    def trouble(self) -> str:
        """Why nothing can run just now, if that is so."""
        return ""

    def submit(self, delivery: Delivery) -> None:
        arrived_ns, request = time.monotonic_ns(), delivery.request
        try:
            if self._decoupled:
                raise InferError(
                    Code.UNIMPLEMENTED,
                    f"model {quoted(request.model)} is decoupled, and this release cannot stream its responses",
                )
            accepted = self.signature.accept(request)
        except InferError as error:
            self.fail(delivery, error, arrived_ns)
        else:
            self.schedule(delivery, accepted, arrived_ns)

    @abc.abstractmethod
    def schedule(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        """See that a valid request gets its one response."""

    @abc.abstractmethod
    async def stop(self) -> None:
        """Free what the version holds. Requests that are still unanswered stay so."""

    def fail(self, delivery: Delivery, error: InferError, arrived_ns: int, in_backend: bool = False) -> None:
        self.statistics.failed(error, time.monotonic_ns() - arrived_ns, in_backend)
        delivery.respond(Reply.failure(error))

"""What the HTTP and gRPC front ends share."""

import logging
from dataclasses import dataclass, field
from typing import Protocol

from inferbus.errors import Code, InferError
from inferbus.memory.pool import Pool

log = logging.getLogger(__name__)

STALL_S = 60  # the longest silence within a request, or while a reply is unread
IDLE_S = 3600


class Connection(Protocol):
    def close(self) -> None:
        """Finish writing, then close."""

    def check_progress(self) -> None:
        """Called every few seconds, to drop a peer that has stalled."""


@dataclass
class Context:
    pool: Pool
    max_request_bytes: int
    timeout_s: float
    connections: set[Connection] = field(default_factory=set)


def as_infer_error(error: Exception) -> InferError:
    """A fault of ours is logged in full, and its caller still gets an answer."""
    if isinstance(error, InferError):
        return error
    log.error("handling a request failed", exc_info=error)
    return InferError(Code.INTERNAL, f"the gateway failed with {type(error).__name__}; see the server's log")

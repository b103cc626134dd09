"""What the HTTP and gRPC front ends share."""

import asyncio
import logging
from collections.abc import Callable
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


class Backlog:
    """Runs like jobs back to back at the end of a loop turn.

    Python between system calls runs on cold caches, and each lone write has to wake its reader again.
    """

    def __init__(self) -> None:
        self._jobs: list[Callable[[], None]] = []

    def add(self, job: Callable[[], None]) -> None:
        if not self._jobs:
            asyncio.get_running_loop().call_soon(self.run)
        self._jobs.append(job)

    def run(self) -> None:
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            try:
                job()
            except Exception:  # the other jobs belong to other clients
                log.exception("serving a connection failed")


@dataclass
class Context:
    pool: Pool
    max_request_bytes: int
    timeout_s: float
    connections: set[Connection] = field(default_factory=set)
    to_parse: Backlog = field(default_factory=Backlog)
    to_write: Backlog = field(default_factory=Backlog)


def as_infer_error(error: Exception) -> InferError:
    """A fault of ours is logged in full, and its caller still gets an answer."""
    if isinstance(error, InferError):
        return error
    log.error("handling a request failed", exc_info=error)
    return InferError(Code.INTERNAL, f"the gateway failed with {type(error).__name__}; see the server's log")

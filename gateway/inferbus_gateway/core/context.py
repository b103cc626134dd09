"""What the HTTP and gRPC front ends share."""

import asyncio
import contextlib
import logging
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from sys import getsizeof
from typing import TYPE_CHECKING, Protocol

from inferbus.protocol.messages import PROTOCOL_PARAMETERS, Request, checked_parameters
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus.transfer.offload import Offload
from inferbus.transfer.pool import Pool
from inferbus_gateway.access.guard import AUTHORIZATION, Guard
from inferbus_gateway.access.identity import ANYONE, Network, Peer
from inferbus_gateway.core.admission import Budget

if TYPE_CHECKING:
    from inferbus.jobs.store import JobStore

log = logging.getLogger(__name__)

Job = Callable[[], None]

IDLE_S = 3600
HOLD_AT_BYTES = 2**20  # of one stream's unsent responses, where its model is told to wait
MAX_UNSENT_BYTES = 2**30  # of one connection's responses
MAX_TEXT_BYTES = 8 * 2**20  # of a request's id, names and parameters
COUNT_FROM_BYTES = 4096  # of a request that is still arriving; less is no more than its connection or stream takes

# What one turn of the event loop may do for one request. At their worst, each takes some tens of milliseconds.
QUICK_BYTES = 256 * 1024  # of JSON or protobuf to parse
QUICK_OUTPUT_BYTES = 128 * 1024  # of tensors to write as JSON
STEP_BYTES = 2 * 2**20  # to copy or send
READ_STEP_S = 0.002  # for one read of a socket, of which the loop makes up to 32 in a row

_ENTRY_BYTES = 128  # of the objects around a tensor or a parameter


class DeferredCalls:
    """Runs like calls back to back at the end of a loop turn.

    Python between system calls runs on cold caches, and each lone write has to wake its reader again.
    """

    def __init__(self) -> None:
        self._jobs: list[Job | None] = []  # none keeps the place of one that has run
        self._is_quiet = False  # the last turn had one job

    @cached_property
    def _call_soon(self) -> Callable[[Job], object]:
        return asyncio.get_running_loop().call_soon  # asking for the loop costs a system call

    def add(self, job: Job) -> None:
        if not self._jobs:
            self._call_soon(self.run)
        self._jobs.append(job)

    def hurry(self, job: Job) -> None:
        """As `add`, but while jobs come singly, the first of a turn runs at once."""
        if self._jobs:
            self._jobs.append(job)
        elif self._is_quiet:
            self._jobs.append(None)
            try:
                job()
            except Exception:
                log.exception("serving a connection failed")
            self._call_soon(self.run)
        else:
            self.add(job)

    def run(self) -> None:
        jobs, self._jobs = self._jobs, []
        self._is_quiet = len(jobs) == 1
        for job in filter(None, jobs):
            try:
                job()
            except Exception:  # the other jobs belong to other clients
                log.exception("serving a connection failed")


@dataclass(frozen=True)
class Limits:
    request_bytes: int
    inflated_bytes: int
    tensors: int
    nesting: int  # of a tensor's dimensions, and so of its lists in JSON
    timeout_s: float
    stall_s: float  # the longest silence within a request, or while a reply is unread

    def checked_size(self, request: Request) -> int:
        """Text counts too, since it waits in memory beside the tensors."""
        size, text, count = 0, getsizeof(request.id) if request.id else 0, len(request.inputs)
        if request.outputs:
            text, count = text + sum(map(getsizeof, request.outputs)), max(count, len(request.outputs))
        if count > self.tensors:
            raise invalid(f"the request names {count} inputs or outputs; the limit, --max-tensors, is {self.tensors}")
        for tensor in request.inputs:
            if len(tensor.shape) > self.nesting:
                raise invalid(
                    f"input {quoted(tensor.name)} has over {self.nesting} dimensions, the limit of --max-nesting"
                )
            size += len(tensor.data)
            text += len(tensor.name) + _ENTRY_BYTES
        if request.parameters:
            for key, value in request.parameters.items():
                text += len(key) + (getsizeof(value) if type(value) is str else 0) + _ENTRY_BYTES
        if text > MAX_TEXT_BYTES:
            problem = f"the request's id, names and parameters take {text} bytes"
            raise invalid(f"{problem}; the limit is {MAX_TEXT_BYTES}, so send long text as a BYTES input")
        return size + text


class Connection(Protocol):
    def close(self) -> None:
        """Finish answering, then close."""

    def check_progress(self) -> None:
        """Called every few seconds, to drop a peer that has stalled."""


@dataclass
class Context:
    pool: Pool
    limits: Limits
    budget: Budget
    trusted_peers: Sequence[Network] = ()
    http_forwards: re.Pattern[str] | None = None  # the headers that become parameters
    grpc_forwards: re.Pattern[str] | None = None
    http_guard: Guard = field(default_factory=Guard)
    grpc_guard: Guard = field(default_factory=Guard)
    jobs: "JobStore | None" = None
    metrics_guard: Guard = field(default_factory=Guard)
    connections: set[Connection] = field(default_factory=set)
    to_parse: DeferredCalls = field(default_factory=DeferredCalls)
    to_write: DeferredCalls = field(default_factory=DeferredCalls)
    offload: Offload = field(default_factory=Offload)


def client_of(peer: Peer) -> str:
    """Whose share a request takes. Without keys there is only its address to go by."""
    return peer.identity.tenant or peer.host


def body_too_large() -> InferError:
    problem = f"the request has over {QUICK_BYTES} bytes"
    return InferError(Code.RESOURCE_EXHAUSTED, f"{problem}, the limit for all but inference, jobs and loading a model")


def peer_host(transport: asyncio.BaseTransport) -> str:
    """A peer that has already gone has no address."""
    return str((transport.get_extra_info("peername") or ["0.0.0.0"])[0])


def hang_up(transport: asyncio.Transport) -> None:
    """Close once all is written. TLS would also wait for the peer's goodbye, which an idle client never sends."""
    if not transport.is_closing() and transport.get_extra_info("ssl_object"):
        with contextlib.suppress(OSError), transport.get_extra_info("socket").dup() as same:
            same.shutdown(socket.SHUT_RD)
    transport.close()


def forward_headers(pattern: re.Pattern[str], headers: Mapping[bytes, bytes], request: Request, peer: Peer) -> None:
    if peer.identity is not ANYONE:  # a model must not learn its callers' keys
        headers = {name: value for name, value in headers.items() if name != AUTHORIZATION}
    named = ((name.decode("latin-1"), value) for name, value in headers.items() if not name.startswith(b":"))
    chosen = {name: value.decode(errors="replace") for name, value in named if pattern.search(name)}
    if chosen := {name: value for name, value in chosen.items() if name not in PROTOCOL_PARAMETERS}:
        request.parameters = checked_parameters((request.parameters or {}) | chosen)

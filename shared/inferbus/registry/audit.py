"""The record that a control action leaves: a log line that no log level hides, and an entry in the registry.

    async with audit.recording(registry, audit.Actor(key_name, peer_address), "model.load", name):
        await load(name)

Commands pass `audit.command_line_user()`. An action is named NOUN.VERB.
"""

import asyncio
import contextlib
import datetime
import getpass
import logging
import os
import socket
from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

import msgspec

from inferbus.registry.base import Registry
from inferbus.system import logs
from inferbus.system.errors import Code, InferError, sendable
from inferbus.system.redaction import redacted

FORMAT = 1
KEPT = 10_000  # of each kind
MAX_FIELD_CHARS = 300
STORE_PATIENCE_S = 1.0
_SEARCHED_CHARS = 1024  # for credentials; anyone can have a long name refused

# Anyone can be refused, and some clients register memory for every request. Neither may push the rest out.
_CHANGES, _REFUSALS, _MEMORY = _KINDS = ("changes", "refusals", "memory")
_REFUSED = (Code.PERMISSION_DENIED, Code.UNAUTHENTICATED)

_log = logging.getLogger(logs.AUDIT_LOGGER)
_log.setLevel(logging.INFO)

Outcome = Literal["done", "failed", "refused", "interrupted"]


class Actor(NamedTuple):
    who: str  # a key's or a user's name, never the key; empty if unknown
    source: str  # an address or a host


class Record(msgspec.Struct, frozen=True):
    format: int
    time: str
    who: str
    source: str
    action: str
    target: str
    outcome: str
    detail: str = ""


def command_line_user() -> Actor:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = f"uid {os.getuid()}"
    return Actor(name, f"command line on {socket.gethostname()}")


@contextlib.asynccontextmanager
async def recording(
    registry: Registry | None, actor: Actor, action: str, target: str, detail: str = ""
) -> AsyncIterator[None]:
    """Record how the block ends."""
    try:
        yield
    except Exception as error:
        outcome: Outcome = "refused" if isinstance(error, InferError) and error.code in _REFUSED else "failed"
        await record(registry, actor, action, target, outcome, "; ".join(filter(None, [detail, str(error)])))
        raise
    except asyncio.CancelledError:  # the caller left, and the action may go on without it
        await record(registry, actor, action, target, "interrupted", detail)
        raise
    await record(registry, actor, action, target, "done", detail)


async def record(
    registry: Registry | None, actor: Actor, action: str, target: str, outcome: Outcome = "done", detail: str = ""
) -> None:
    """Never raises. With no registry, or one that is down, there is only the log line."""
    time = datetime.datetime.now(datetime.UTC).strftime("%FT%T.%fZ")
    texts = (actor.who or "anonymous", actor.source, action, target, outcome, detail)
    entry = Record(FORMAT, time, *(redacted(sendable(text[:_SEARCHED_CHARS]))[:MAX_FIELD_CHARS] for text in texts))
    _log.info("audit", extra={logs.AUDIT_FIELD: msgspec.structs.asdict(entry)})
    if registry is None:
        return
    kind = _REFUSALS if outcome == "refused" else _MEMORY if action.startswith("shared_memory.") else _CHANGES
    try:
        async with asyncio.timeout(STORE_PATIENCE_S):
            await registry.append_audit(kind, msgspec.json.encode(entry).decode(), KEPT)
    except (InferError, TimeoutError) as error:
        reason = str(error) or "it is too slow"
        if reason not in detail:  # if the action failed for that reason, its own error has said so
            logging.getLogger(__name__).warning("the registry lacks the audit record of %s: %s", action, reason)


async def read(registry: Registry) -> list[Record]:
    """Oldest first."""
    records = []
    for kind in _KINDS:
        for text in await registry.read_audit(kind):
            with contextlib.suppress(msgspec.DecodeError):
                records.append(msgspec.json.decode(text, type=Record))
    return sorted(records, key=lambda entry: entry.time)

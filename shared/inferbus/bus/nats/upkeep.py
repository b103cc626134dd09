"""Gives every queue a limit in bytes, and every stream three replicas once NATS has the servers for them.

Neither can be settled when a stream is made. NATS reserves memory for each limit, so a queue's share depends on how
many there are, and a stream that is made while a server is down gets one replica.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime
from typing import Any

from inferbus.bus.nats import NatsBus, jetstream, subjects
from inferbus.bus.nats.jetstream import JetStreamError
from inferbus.bus.nats.link import Link
from inferbus.bus.nats_users import GATEWAY, ROOM_PROBE
from inferbus.system import tasks
from inferbus.system.errors import InferError

log = logging.getLogger(__name__)

EVERY_S = 10
PAUSE_S = 0.5  # between rounds, while queues are being made
MAX_BACK_OFF_S = 60
TIMEOUT_S = 10  # a cluster waits for its missing servers, and for elections
MAX_QUEUE_BYTES = 8 * 2**30  # as many of the largest requests as a queue takes
MIN_QUEUE_BYTES = 2**16
AMPLE_BYTES = 2**28  # with less for each, idle queues give half of theirs to those that are busy
BUSY_FOR_S = 600  # after its last request
QUEUES_PART = 0.75  # of NATS's memory; the rest is left for new queues, and for other applications

_OURS = "inferbus chose this limit: "  # begins a description. With any other, a stream is the operator's
_NO_ROOM = (10002, 10005, 10023, 10028, 10122)  # in the account, the cluster or the server, or for one stream

Info = dict[str, Any]  # as STREAM.INFO gives it


@contextlib.asynccontextmanager
async def maintaining_streams(bus: NatsBus, claim: Callable[[str, str, float], Awaitable[bool]]) -> AsyncIterator[None]:
    """`claim` is the registry's. One process of each NATS user is enough; with no Redis to choose it, all do it."""

    async def is_my_turn() -> bool:
        try:
            return await claim(f"streams:{bus.link.user}", bus.link.id, 1.5 * EVERY_S)
        except InferError:
            return True

    task = tasks.spawn(StreamMaintainer(bus.storage_link).run(bus.link.queue_lacks_limit, is_my_turn))
    try:
        yield
    finally:
        await tasks.end_loops(task)


class StreamMaintainer:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._settled: object = None  # what the limits were last worked out for

    async def run(self, queue_lacks_limit: asyncio.Event, is_my_turn: Callable[[], Awaitable[bool]]) -> None:
        back_off_s, reported = 0.0, ""
        while True:
            await tasks.poll_until(lambda: self._link.connected, float("inf"), 0.1)
            try:
                if queue_lacks_limit.is_set() or back_off_s or await is_my_turn():
                    queue_lacks_limit.clear()
                    await self.maintain()
            except JetStreamError as error:
                # One failure is usually an election, or two processes that are at it together.
                if back_off_s >= EVERY_S and str(error) != reported:
                    log.warning("cannot set the limits and replicas of NATS's streams: %s", reported := str(error))
                back_off_s = min(2 * back_off_s or PAUSE_S, MAX_BACK_OFF_S)
                await asyncio.sleep(back_off_s)
            else:
                back_off_s, reported = 0, ""
                await asyncio.sleep(PAUSE_S)
                await tasks.wait_for(queue_lacks_limit, EVERY_S)

    async def maintain(self) -> None:
        streams, silent = await self._list()
        if any(_name(each) == ROOM_PROBE for each in streams):  # its process may have died
            await self._ask(f"STREAM.DELETE.{ROOM_PROBE}")
        streams = [each for each in streams if _is_ours(each)]
        # Limits first, as a server takes no replica of a queue that it has no room for.
        try:
            await self._share_memory(list(filter(_has_our_limit, streams)), sum(map(subjects.is_queue, silent)))
        except JetStreamError:
            await self._replicate(streams)
            raise
        await self._replicate(streams)

    async def _list(self) -> tuple[list[Info], set[str]]:
        """With the names of those whose servers did not answer."""
        streams: list[Info] = []
        silent: set[str] = set()
        offset = 0
        while True:
            page = jetstream.checked(await self._ask("STREAM.LIST", {"offset": offset}))
            streams += page.get("streams") or ()
            silent.update(page.get("missing") or ())
            if (offset := offset + page["limit"]) >= page["total"] or not page["limit"]:
                return streams, silent

    async def _share_memory(self, queues: list[Info], silent: int) -> None:
        # In a cluster that is not whole, the probe finds the emptiest server, which may have none of these queues.
        replicas = jetstream.REPLICAS if all(map(_is_whole, queues)) else 1
        count, busy = len(queues) + silent, set(map(_name, filter(_is_busy, queues)))
        basis = (self._link.generation, count, replicas, busy, {_name(each): _limit(each) for each in queues})
        if not queues or self._settled == basis:
            return
        reserved = sum(_limit(each) for each in queues if not _is_clustered(each) or each["config"]["num_replicas"] > 1)
        idle_share = busy_share = await self._find_share(count, 0, reserved, replicas)
        if idle_share < AMPLE_BYTES and 0 < len(busy) < count / 2:
            idle_share = max(idle_share // 2, MIN_QUEUE_BYTES)
            busy_share = await self._find_share(len(busy), (count - len(busy)) * idle_share, reserved, replicas)
        shares = {_name(each): busy_share if _name(each) in busy else idle_share for each in queues}
        growths = {name: shares[name] - _limit(each) for each in queues if shares[name := _name(each)] != _limit(each)}
        for name in sorted(growths, key=growths.__getitem__):  # those that shrink make room for the rest
            jetstream.checked(await self._update(name, max_bytes=shares[name], description=f"{_OURS}{shares[name]}"))
        if growths and idle_share < self._link.max_message_bytes:
            problem = f"NATS has memory for only {idle_share} bytes in most of its {count} queues"
            log.warning("%s, so requests may be refused; raise its max_memory_store", problem)
        if not growths:  # after a change, another process's probe may have been in the way, so look once more
            self._settled = basis

    async def _find_share(self, queues: int, for_others: int, reserved: int, replicas: int) -> int:
        """The largest power of two that fits, so that limits seldom change."""
        share = MAX_QUEUE_BYTES
        while share > MIN_QUEUE_BYTES:
            if await self._has_room((queues * share + for_others) / QUEUES_PART - reserved, replicas):
                break
            share //= 2
        return share

    async def _has_room(self, size: float, replicas: int) -> bool:
        """NATS tells its clients nothing of its memory, except whether it can reserve so much."""
        if size < 1:
            return True
        config = {"name": ROOM_PROBE, "storage": "memory", "max_bytes": int(size), "num_replicas": replicas}
        response = await self._ask(f"STREAM.CREATE.{ROOM_PROBE}", config)
        if response.get("error", {}).get("err_code") in _NO_ROOM:
            return False
        jetstream.checked(response)
        await self._ask(f"STREAM.DELETE.{ROOM_PROBE}")
        return True

    async def _replicate(self, streams: list[Info]) -> None:
        """Their consumers follow them."""
        for stream in streams:
            name, is_short = _name(stream), stream["config"]["num_replicas"] < jetstream.REPLICAS
            if is_short and _is_clustered(stream) and not (self._link.user == GATEWAY and name.startswith("OBJ_")):
                response = await self._update(name, num_replicas=jetstream.REPLICAS)
                if response.get("error", {}).get("err_code") not in _NO_ROOM:  # as with too few servers
                    jetstream.checked(response)
                    log.info("the stream %s now has %d replicas", name, jetstream.REPLICAS)

    async def _update(self, stream: str, **changes: object) -> Any:
        """An update replaces the whole configuration, so it is read at the last moment."""
        config = jetstream.checked(await self._ask(f"STREAM.INFO.{stream}"))["config"]
        return await self._ask(f"STREAM.UPDATE.{stream}", config | changes)

    async def _ask(self, operation: str, body: object = None) -> Any:
        return await jetstream.ask(self._link, operation, body, TIMEOUT_S)


def _name(stream: Info) -> str:
    return str(stream["config"]["name"])


def _limit(stream: Info) -> int:
    return max(int(stream["config"]["max_bytes"]), 0)


def _is_ours(stream: Info) -> bool:
    is_named_so = _name(stream).removeprefix("OBJ_").startswith("inferbus_") and _name(stream) != ROOM_PROBE
    return is_named_so and stream["config"].get("description", _OURS).startswith(_OURS)


def _has_our_limit(stream: Info) -> bool:
    """A limit that an operator has set differs from the one in the description."""
    config = stream["config"]
    is_queue = subjects.is_queue(_name(stream)) and config["storage"] == "memory"
    return is_queue and (not _limit(stream) or config.get("description") == f"{_OURS}{_limit(stream)}")


def _is_busy(queue: Info) -> bool:
    state = queue["state"]
    if state["messages"] or not state["last_seq"]:
        return bool(state["messages"])
    return time.time() - datetime.fromisoformat(state["last_ts"]).timestamp() < BUSY_FOR_S


def _is_clustered(stream: Info) -> bool:
    return bool(stream.get("cluster", {}).get("name"))


def _is_whole(stream: Info) -> bool:
    others = stream.get("cluster", {}).get("replicas") or ()
    return sum(not each.get("offline") for each in others) >= jetstream.REPLICAS - 1

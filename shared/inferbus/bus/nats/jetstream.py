"""The few JetStream calls that the bus makes. They work from nats-server 2.9 on."""

import asyncio
import base64
import contextlib
import json
import time
from datetime import datetime
from typing import Any, NamedTuple

from inferbus.bus.base import MAX_QUEUED, Depth
from inferbus.bus.nats import subjects
from inferbus.bus.nats.link import LINK_ERRORS, OUT_OF_TOUCH_S, Link, NotAllowedError
from inferbus.bus.nats_users import is_producer, sent_by

ACK_WAIT_S = OUT_OF_TOUCH_S
PULL_EXPIRES_S = 3  # sooner, or a frozen worker's pull would take its own requests again
API_TIMEOUT_S = 2
REPLICAS = 3

ACK, IN_PROGRESS, TERMINATE = b"", b"+WPI", b"+TERM"
STREAM_FULL, LEADERLESS = 10077, 10008
HEAD_BYTES = 48  # enough of a message to tell it from any other

_CONSUMER = "workers"
_NS_PER_S = 10**9
_NO_CONSUMER, _NO_MESSAGE, _NO_STREAM = 10014, 10037, 10059


class JetStreamError(Exception):
    pass


class PubAck(NamedTuple):
    sequence: int
    error_code: int
    description: str


async def ensure_queue(link: Link, model: str, background: bool = False) -> None:
    stream, subject = subjects.stream(model, background), subjects.requests(model, background)
    stream_config = {
        "name": stream,
        "subjects": [subject, sent_by("*", subject)],
        "retention": "workqueue",
        "storage": "memory",
        "discard": "new",
        "max_msgs": MAX_QUEUED,
    }
    consumer_config = {
        "durable_name": _CONSUMER,
        "ack_policy": "explicit",
        "ack_wait": ACK_WAIT_S * _NS_PER_S,
        "max_ack_pending": -1,  # each worker's window is the limit
        "max_waiting": MAX_QUEUED,
    }
    # An operator may have tuned what exists, so it is left as it is.
    info = await ask(link, f"STREAM.INFO.{stream}")
    if info.get("error", {}).get("err_code") == _NO_STREAM:
        create = f"STREAM.CREATE.{stream}"
        if "error" in (info := await ask(link, create, stream_config | {"num_replicas": REPLICAS})):  # too few servers
            info = await ask(link, create, stream_config)
    if checked(info)["config"]["max_bytes"] <= 0:
        link.queue_lacks_limit.set()
    if await _is_missing(link, f"CONSUMER.INFO.{stream}.{_CONSUMER}"):
        create = f"CONSUMER.DURABLE.CREATE.{stream}.{_CONSUMER}"
        checked(await ask(link, create, {"stream_name": stream, "config": consumer_config}))


async def backlog(link: Link, model: str) -> int:
    return sum(each.get("num_pending", 0) for each in await _consumers(link, model))


async def depth(link: Link, model: str) -> Depth:
    """The age is by this host's clock against NATS's, so it is only for showing."""
    consumers, oldest_s = await _consumers(link, model), 0.0
    for consumer in consumers:
        if consumer.get("num_pending") or consumer.get("num_ack_pending"):
            with contextlib.suppress(JetStreamError, KeyError):
                state = (await ask(link, f"STREAM.INFO.{consumer['stream_name']}"))["state"]
                if state["messages"]:
                    oldest_s = max(oldest_s, time.time() - datetime.fromisoformat(state["first_ts"]).timestamp())
    waiting, taken = (sum(each.get(key, 0) for each in consumers) for key in ("num_pending", "num_ack_pending"))
    return Depth(waiting, taken, oldest_s)


async def _consumers(link: Link, model: str) -> list[Any]:
    questions = (ask(link, f"CONSUMER.INFO.{subjects.stream(model, each)}.{_CONSUMER}") for each in (False, True))
    return [each for each in await asyncio.gather(*questions, return_exceptions=True) if isinstance(each, dict)]


async def has_lost(link: Link, stream: str, pub_ack: bytes, head: bytes) -> bool:
    """Whether a message is known to be no longer in its queue. One made anew gives out the same numbers again."""
    try:
        if is_producer(link.user):
            return await _is_outside_queue(link, stream, read_pub_ack(pub_ack).sequence)
        found = await ask(link, f"STREAM.MSG.GET.{stream}", {"seq": read_pub_ack(pub_ack).sequence})
    except JetStreamError:
        return False
    if "error" in found:
        return found["error"].get("err_code") in (_NO_MESSAGE, _NO_STREAM)
    return not base64.b64decode(found["message"].get("data", "")[: 2 * HEAD_BYTES]).startswith(head)


async def _is_outside_queue(link: Link, stream: str, sequence: int) -> bool:
    """A producer may not read a queue, so it learns of a loss only once the messages before its own have gone."""
    found = await ask(link, f"STREAM.INFO.{stream}")
    if "error" in found:
        return bool(found["error"].get("err_code") == _NO_STREAM)
    return not (found["state"]["messages"] and found["state"]["first_seq"] <= sequence <= found["state"]["last_seq"])


async def lacks_stream(link: Link, stream: str) -> bool:
    """False if JetStream does not say."""
    try:
        return await _is_missing(link, f"STREAM.INFO.{stream}")
    except JetStreamError:
        return False


def pull_subject(stream: str) -> str:
    return f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{_CONSUMER}"


def pull_request(count: int, for_s: float) -> bytes:
    return b'{"batch":%d,"expires":%d}' % (count, for_s * _NS_PER_S)


def sweep_request(count: int) -> bytes:
    return b'{"batch":%d,"no_wait":true}' % count


def delete_message(link: Link, stream: str, sequence: int) -> None:
    if is_producer(link.user):  # it could delete anyone's; workers drop what has been cancelled anyway
        return
    subject = f"$JS.API.STREAM.MSG.DELETE.{stream}"
    link.post(subject, b'{"seq":%d,"no_erase":true}' % sequence, subjects.private(link.id, "unread"))


def read_pub_ack(message: bytes) -> PubAck:
    ack = json.loads(message)
    error = ack.get("error", {})
    return PubAck(ack.get("seq", 0), error.get("err_code", 0), error.get("description", ""))


def read_ack_subject(ack_subject: str) -> tuple[int, int]:
    """How often a message has been delivered, and when it was stored, in nanoseconds on NATS's wall clock."""
    tokens = ack_subject.split(".")
    first = 4 if len(tokens) == 9 else 6  # the longer form adds a domain and an account
    return int(tokens[first]), int(tokens[first + 3])


async def _is_missing(link: Link, operation: str) -> bool:
    response = await ask(link, operation)
    if response.get("error", {}).get("err_code") in (_NO_STREAM, _NO_CONSUMER):
        return True
    checked(response)
    return False


async def ask(link: Link, operation: str, body: object = None, timeout_s: float = API_TIMEOUT_S) -> Any:
    payload = b"" if body is None else json.dumps(body).encode()
    try:
        return json.loads(await link.request(f"$JS.API.{operation}", payload, timeout_s))
    except NotAllowedError as error:
        raise JetStreamError(f"{error}; run `inferbus brokers` again, and reload NATS") from None
    except LINK_ERRORS as error:
        raise JetStreamError(f"JetStream does not answer ({error}); does nats-server run with --jetstream?") from None


def checked(response: Any) -> Any:
    if "error" in response:
        raise JetStreamError(response["error"].get("description", "JetStream refused"))
    return response

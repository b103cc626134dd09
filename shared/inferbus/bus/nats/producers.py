"""How servers hear producers, whose accounts put their user's name before a subject. No producer can forge that."""

from functools import partial

from nats.aio.msg import Msg

from inferbus.bus.nats.link import Handler, Link
from inferbus.bus.nats_users import FROM, sent_by
from inferbus.protocol import wire

_ANYONE = "*"


def producer_of(subject: str) -> str:
    """Nothing for a message from the servers' own account."""
    return subject.split(".", 3)[2] if subject.startswith(FROM) else ""


def check_sender(producer: str, sender: str) -> None:
    """The sender says where the replies go, and whose requests a cancellation ends."""
    if sender.partition(".")[0] != producer:
        raise wire.MalformedError(f"the NATS user {producer} gave the sender {sender}; expected {producer}.WORD")


async def answer_all(link: Link, subject: str, handler: Handler, group: str = "") -> None:
    """Subscribe to questions from servers and producers alike."""
    await link.subscribe(subject, handler, group)
    await link.subscribe(sent_by(_ANYONE, subject), partial(_with_own_address, handler), group)


async def stop_answering(link: Link, subject: str) -> None:
    await link.unsubscribe(sent_by(_ANYONE, subject))
    await link.unsubscribe(subject)


def _with_own_address(handler: Handler, message: Msg) -> None:
    """NATS passes on whatever reply address the producer wrote."""
    if not message.reply or message.reply.startswith(f"_INBOX.{producer_of(message.subject)}."):
        handler(message)

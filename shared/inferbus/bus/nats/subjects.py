"""Every subject and stream name. A model's name is only ever used through `model_token`."""

import hashlib
import re
import secrets

from inferbus.bus.nats_users import CROSSING_REPLY

_PREFIX = "inferbus.v1"
STORE = f"{_PREFIX}.jobstore"  # of jobs and orders on disk; only gateways and workers may publish under it
_MAX_TOKEN_CHARS = 200  # stream names end at 255


def model_token(model: str) -> str:
    raw = model.encode(errors="surrogatepass")
    token = re.sub(rb"[^A-Za-z0-9_-]", lambda match: b"=%02X" % match[0][0], raw).decode()
    return token if 0 < len(token) <= _MAX_TOKEN_CHARS else f"=={hashlib.sha256(raw).hexdigest()}"


def stream(model: str, background: bool = False) -> str:
    return f"inferbus_{'background_' if background else ''}v1_{model_token(model)}"


def is_queue(name: str) -> bool:
    return name.startswith(("inferbus_v1_", "inferbus_background_v1_"))


def requests(model: str, background: bool = False) -> str:
    return f"{_PREFIX}.{'background' if background else 'infer'}.{model_token(model)}"


def cancellations(model: str) -> str:
    return f"{_PREFIX}.cancel.{model_token(model)}"


def credits(model: str) -> str:
    return f"{_PREFIX}.credit.{model_token(model)}"


def roll_call(model: str) -> str:
    return f"{_PREFIX}.serving.{model_token(model)}"


def sequence(model: str, sequence_id: object) -> str:
    """The number 7 and the string "7" are different sequences."""
    text = f"s{sequence_id}" if isinstance(sequence_id, str) else f"n{sequence_id}"
    return f"{_PREFIX}.sequence.{model_token(model)}.{model_token(text)}"


def new_process(user: str) -> str:
    """With the user as a word of its own, NATS can keep one user from another's subjects."""
    return f"{user}.{secrets.token_hex(12)}" if user else secrets.token_hex(12)


def inbox(process: str) -> str:
    return f"{_PREFIX}.inbox.{process}"


def tensor_reads(owner: str) -> str:
    return f"{_PREFIX}.tensor.{owner}.read"


def tensor_releases(owner: str) -> str:
    return f"{_PREFIX}.tensor.{owner}.release"


def private(process: str, purpose: str) -> str:
    """Where the NATS server itself answers a process. Each is new, because a process's id is no secret."""
    return f"_INBOX.{process}.{purpose}.{secrets.token_hex(6)}"


def is_private(subject: str) -> bool:
    return subject.startswith(("_INBOX.", CROSSING_REPLY)) and subject.isascii() and subject.isprintable()

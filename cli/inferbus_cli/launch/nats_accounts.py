"""NATS's accounts: one for the servers, and one for each producer.

NATS checks no reply address against permissions, so a producer can have an answer published anywhere in its own
account. What crosses between the accounts is therefore the real limit, and all of it is listed here.
"""

from collections.abc import Mapping
from typing import Any

from inferbus.bus.nats_users import SERVERS, is_producer, permissions_of, sent_by, tenant_of

SERVERS_ACCOUNT = "inferbus"

_OURS = "inferbus.v1"
_QUEUES = [f"{_OURS}.infer.*", f"{_OURS}.background.*"]
# With the last, NATS leaves the others to these imports, rather than answer that the account has no JetStream.
_QUESTIONS = ["$JS.API.STREAM.INFO.*", "$JS.API.CONSUMER.INFO.*.workers", "$JS.API.INFO"]

Account = dict[str, Any]


def accounts(passwords: Mapping[str, str]) -> dict[str, Account]:
    def account(users: list[str]) -> Account:
        listed = [{"user": user, "password": passwords[user], "permissions": permissions_of(user)} for user in users]
        return {"users": listed, "imports": [], "exports": []}

    producers = list(filter(is_producer, passwords))
    found = {user: account([user]) for user in producers}
    found[SERVERS_ACCOUNT] = account([user for user in passwords if user not in producers]) | {"jetstream": "enabled"}
    found[SERVERS_ACCOUNT]["exports"] += [{"service": each, "accounts": producers} for each in _QUESTIONS if producers]
    for user in producers:
        _join(found, user)
    return found


def _join(found: dict[str, Account], user: str) -> None:
    def share(kind: str, subject: str, exporter: str, importer: str, **renaming: str) -> None:
        found[exporter]["exports"].append({kind: subject, "accounts": [importer]})
        found[importer]["imports"].append({kind: {"account": exporter, "subject": subject}, **renaming})

    # In a service, NATS replaces the reply address with one that leads back, once. JetStream answers only those.
    for subject in _QUEUES:
        share("service", sent_by(user, subject), SERVERS_ACCOUNT, user, to=subject)
    found[user]["imports"] += [{"service": {"account": SERVERS_ACCOUNT, "subject": each}} for each in _QUESTIONS]
    share("service", f"{_OURS}.tensor.{user}.*.read", user, SERVERS_ACCOUNT)

    # A stream keeps "no responders", which sequences rely on, but also the reply address. Servers check it against
    # the user in the prefix, or else they never answer.
    named = [f"{_OURS}.serving.*", f"{_OURS}.sequence.*.*", f"{_OURS}.jobs.{tenant_of(user)}.*"]
    for subject in [*named, *(f"{_OURS}.tensor.{server}.*.read" for server in SERVERS)]:
        share("stream", subject, user, SERVERS_ACCOUNT, prefix=sent_by(user, "").rstrip("."))
    for subject in [
        f"{_OURS}.cancel.*",
        f"{_OURS}.credit.*",
        *(f"{_OURS}.tensor.{each}.*.release" for each in SERVERS),
    ]:
        share("stream", subject, user, SERVERS_ACCOUNT)
    for subject in (f"{_OURS}.inbox.{user}.*", f"_INBOX.{user}.>"):
        share("stream", subject, SERVERS_ACCOUNT, user)

"""`inferbus keys`: makes, lists and revokes API keys, sets tenants' limits, and opens a cluster again."""

import argparse
import asyncio
import contextlib
import json
import os
import re
import sys
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import pydantic

from inferbus.bus.nats.key_mark import NatsKeyMark
from inferbus.registry import audit, orders
from inferbus.registry.redis import RedisRegistry
from inferbus.system.errors import InferError, SetupError, quoted
from inferbus_cli.launch.connect import add_broker_flags, connected_bus, connected_registry, redis_url
from inferbus_cli.settings.flags import add_actions
from inferbus_cli.tables import table_of
from inferbus_gateway.access import key_file
from inferbus_gateway.access.identity import Role
from inferbus_gateway.access.key_sources import POLL_S
from inferbus_gateway.access.key_store import KeyStore
from inferbus_gateway.access.records import EVERYONE, AccessConfig, Key, Quota, describe, digest_of, is_name, new_secret

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NONE = "none"
_SPREAD_S = 3 * POLL_S
_ACTIONS = {
    "create": "Make a key, and print it. It is never shown again.",
    "list": "Show the keys and the limits.",
    "revoke": "Stop a key from working, for good.",
    "limit": f"Change a tenant's limits. The value `{_NONE}` lifts one.",
    "open": "Forget that a cluster has had keys, so that gateways answer everyone once they are restarted.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    create, listing, revoke, limit, opening = add_actions(parser, _ACTIONS).values()
    create.add_argument("name")
    create.add_argument(
        "--role", choices=list(map(str, Role)), type=str.lower, default="infer", help="(default: infer)"
    )
    create.add_argument("--models", action="append", metavar="PATTERN,...", help="such as 'team-*' (default: all)")
    create.add_argument("--tenant", help="whose key it is; a tenant's keys share its limits (default: the key's name)")
    create.add_argument("--expires", metavar="WHEN", help="such as 90d, 12h, 30s, or an ISO 8601 time (default: never)")
    listing.add_argument("--json", action="store_true", help="as JSON")
    revoke.add_argument("name")
    limit.add_argument("tenant", help=f"or '{EVERYONE}', for rates that all tenants share")
    for action in (create, limit):
        action.add_argument("--rate", metavar="N", help="the tenant's units a second, over all gateways")
        action.add_argument("--burst", metavar="N", help="how many units it may save up (default: a second's worth)")
        action.add_argument("--unit", metavar="requests|rows", help="what the rates count (default: requests)")
        action.add_argument("--model-rate", action="append", metavar="PATTERN=N", help="for each model that matches")
        action.add_argument("--max-in-flight", metavar="N", help="the most unanswered requests")
        action.add_argument("--best-priority", metavar="N", help="a claim of a better (lower) priority becomes this")
    for action in (create, listing, revoke, limit):
        action.add_argument("--keys-file", metavar="FILE", help="use this file in place of Redis")
        add_broker_flags(action, nats=action is create)
    add_broker_flags(opening)


def run(flags: argparse.Namespace) -> None:
    if flags.action == "open":
        asyncio.run(_open(flags))
        return
    if flags.keys_file and flags.redis:
        raise SetupError("give --keys-file or --redis, not both")
    flags.keys_file = flags.keys_file or ("" if flags.redis else os.environ.get("INFERBUS_KEYS_FILE"))
    if not flags.keys_file:
        try:
            redis_url(flags)
        except SetupError as error:
            raise SetupError(f"{error}; for `inferbus serve`, give --keys-file") from None
    try:
        asyncio.run(_list(flags) if flags.action == "list" else _change(flags))
    except pydantic.ValidationError as error:
        raise SetupError(describe(error)) from None


async def _change(flags: argparse.Namespace) -> None:
    secret, now = new_secret(), datetime.now(UTC).replace(microsecond=0)
    action, target = ("tenant.limit", flags.tenant) if flags.action == "limit" else (f"key.{flags.action}", flags.name)
    given = {
        name: getattr(flags, name, None) for name in ("role", "models", "expires", "model_rate", *Quota.model_fields)
    }
    detail = " ".join(f"{name}={value}" for name, value in given.items() if value is not None)
    async with (
        contextlib.nullcontext() if flags.keys_file else connected_registry(flags) as registry,
        audit.recording(registry, audit.command_line_user(), action, target, detail),
        _editing(flags, registry) as access_config,
    ):
        was_open = not access_config.keys
        if flags.action == "create":
            _create(access_config, flags, secret, now)
        elif flags.action == "revoke":
            _revoke(access_config, flags.name, now)
        else:
            _set_limits(access_config, flags.tenant, flags)
    if flags.action == "create":
        print(secret, flush=True)
        if was_open and not flags.keys_file:
            print("This is the cluster's first key: from now on, every caller needs one.", file=sys.stderr)
            await _mark(flags)
    await asyncio.sleep(POLL_S)  # so that a script's next command finds the change in force


async def _mark(flags: argparse.Namespace) -> None:
    """A gateway does so too, but none may run before Redis is lost."""
    if flags.nats or not flags.redis:  # beside --redis, INFERBUS_NATS may be another cluster's
        with contextlib.suppress(SetupError, InferError):
            async with connected_bus(flags) as bus:
                await NatsKeyMark(bus.link).set()


async def _open(flags: argparse.Namespace) -> None:
    async with (
        connected_registry(flags) as registry,
        connected_bus(flags) as bus,
        audit.recording(registry, audit.command_line_user(), "key.open", "cluster"),
    ):
        await (store := KeyStore(registry)).refresh()
        if active := sorted(key.name for key in store.access_config().keys if key.state(datetime.now(UTC)) == "active"):
            raise SetupError(f"the keys {quoted(active)} still work; revoke them first")
        # Running gateways make each of these again from the one before it, until they have seen that one go.
        await store.forget_keys()
        await asyncio.sleep(_SPREAD_S)
        await registry.put_order(orders.KEYS_REQUIRED, None)
        await asyncio.sleep(_SPREAD_S)
        await (mark := NatsKeyMark(bus.link)).clear()
        await asyncio.sleep(_SPREAD_S)
        await registry.refresh()
        if orders.KEYS_REQUIRED in registry.catalog.orders or await mark.is_set():
            raise SetupError("a gateway has closed the cluster again; retry, and stop the gateways if it happens again")
    print("The cluster has no keys. Restart its gateways, or `inferbus up`, and they answer everyone.")


@contextlib.asynccontextmanager
async def _editing(flags: argparse.Namespace, registry: RedisRegistry | None) -> AsyncIterator[AccessConfig]:
    if registry is None:
        with key_file.editing(Path(flags.keys_file)) as access_config:
            yield access_config
    else:
        await (store := KeyStore(registry)).refresh()
        yield (access_config := store.access_config())
        await store.save(access_config)


def _create(access_config: AccessConfig, flags: argparse.Namespace, secret: str, now: datetime) -> None:
    if any(key.name == flags.name and key.state(now) == "active" for key in access_config.keys):
        raise SetupError(f"there is a key called {quoted(flags.name)}; revoke it, or use another name and --tenant")
    key = Key(
        name=flags.name,
        tenant=flags.tenant or flags.name,
        role=flags.role,
        models=[pattern.strip() for patterns in flags.models or ["*"] for pattern in patterns.split(",")],
        sha256=digest_of(secret.encode()),
        created=now,
        expires=None if flags.expires is None else _expiry(flags.expires),
    )
    _set_limits(access_config, key.tenant, flags)
    access_config.keys.append(key)


def _revoke(access_config: AccessConfig, name: str, now: datetime) -> None:
    if not any(key.name == name for key in access_config.keys):
        raise SetupError(f"there is no key called {quoted(name)}; `inferbus keys list` shows them")
    access_config.keys = [
        key.model_copy(update={"revoked": key.revoked or now}) if key.name == name else key
        for key in access_config.keys
    ]


def _set_limits(access_config: AccessConfig, tenant: str, flags: argparse.Namespace) -> None:
    if not (is_name(tenant) or tenant == EVERYONE):
        raise SetupError(f"{quoted(tenant)} cannot be a tenant's name")
    before = access_config.limits.get(tenant, Quota())
    changes = {name: getattr(flags, name, None) for name in Quota.model_fields}
    fields = before.model_dump() | {name: value for name, value in changes.items() if value is not None}
    for entry in flags.model_rate or ():
        pattern, equals, rate = entry.rpartition("=")
        if not equals:
            raise SetupError(f"--model-rate is {quoted(entry)}; expected PATTERN=N")
        fields["model_rates"][pattern] = rate
    fields["model_rates"] = _without_lifted(fields["model_rates"])
    quota = Quota.model_validate(_without_lifted(fields))
    if quota.burst and not quota.rate:
        raise SetupError(f"a burst needs a rate; give --rate, or --burst {_NONE}")
    if quota != before:
        access_config.limits |= AccessConfig(limits={tenant: quota}).limits


def _without_lifted(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if str(value).lower() != _NONE}


def _expiry(text: str) -> datetime:
    try:
        if span := re.fullmatch(r"(\d+)([smhd])", text.lower()):
            return datetime.now(UTC) + timedelta(seconds=int(span[1]) * _SECONDS[span[2]])
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise SetupError(f"--expires is {quoted(text)}; expected a span such as 90d, or an ISO 8601 time") from None
    if (moment := moment if moment.tzinfo else moment.replace(tzinfo=UTC)) <= datetime.now(UTC):
        raise SetupError(f"--expires is {quoted(text)}, which has passed")
    return moment


async def _list(flags: argparse.Namespace) -> None:
    if flags.keys_file:
        access_config = key_file.read_access_config(Path(flags.keys_file))
    else:
        async with connected_registry(flags) as registry:
            await (store := KeyStore(registry)).refresh()
        access_config = store.access_config()
    keys = [
        key.model_dump(mode="json", exclude={"sha256"}) | {"state": key.state(datetime.now(UTC))}
        for key in sorted(access_config.keys, key=lambda key: (key.name, key.revoked is None))
    ]
    limits = {tenant: quota.model_dump() for tenant, quota in sorted(access_config.limits.items()) if quota != Quota()}
    if flags.json:
        print(json.dumps({"keys": keys, "limits": limits}, indent=2))
        return
    tables = keys, [{"tenant": tenant, **quota} for tenant, quota in limits.items()]
    shown = ([{name: _cell(value) for name, value in row.items()} for row in rows] for rows in tables if rows)
    print("\n\n".join("\n".join(table_of(rows)) for rows in shown) or "There are no keys.")


def _cell(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{pattern}={rate:g}" for pattern, rate in value.items()]
    return (",".join(value) if isinstance(value, list) else str(value or "").removesuffix(".0")) or "-"

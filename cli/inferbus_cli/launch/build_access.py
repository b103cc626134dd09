"""Sets up a gateway's keys, limits and TLS from its settings."""

import ipaddress
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from inferbus.bus.base import Bus
from inferbus.registry.base import Registry
from inferbus.registry.memory import MemoryRegistry
from inferbus.system import tasks
from inferbus_cli.launch.addresses import addresses_of
from inferbus_cli.settings.access import Access
from inferbus_cli.settings.server import FrontendSettings
from inferbus_gateway.access.accounts import Accounts
from inferbus_gateway.access.guard import Keyring
from inferbus_gateway.access.key_sources import POLL_S, KeySources
from inferbus_gateway.access.key_store import KeyStore
from inferbus_gateway.access.limiter import Limiter
from inferbus_gateway.access.shared_limits import SharedLimits
from inferbus_gateway.access.tenancy import Tenancy
from inferbus_gateway.tls import Tls, TlsFiles

if TYPE_CHECKING:  # `serve` loads no client of NATS or Redis
    from inferbus.bus.nats import NatsBus
    from inferbus.registry.redis import RedisRegistry

log = logging.getLogger(__name__)


@asynccontextmanager
async def following_keys(settings: Access, bus: Bus, registry: Registry) -> AsyncIterator[Tenancy]:
    redis = None if isinstance(registry, MemoryRegistry) else cast("RedisRegistry", registry)
    tokens = None
    if settings.jwt_key_set:
        from inferbus_gateway.access.tokens import Provider, Tokens  # its cryptography is slow to import

        claims = settings.jwt_tenant_claim, settings.jwt_role_claim, settings.jwt_models_claim
        provider = Provider(settings.jwt_key_set, settings.jwt_issuer, settings.jwt_audience, *claims)
        tokens = Tokens(provider, lambda: keyring.forget())
    keyring: Keyring = Keyring(time.time, tokens.verify if tokens else None)
    accounts = Accounts(time.monotonic)
    sources, limiter = KeySources(keyring, accounts.set_limits), Limiter(SharedLimits(redis) if redis else None)
    if settings.require_keys or settings.jwt_key_set:
        keyring.close()
    loops = []
    try:
        if settings.keys_file:
            sources.read_file(path := Path(settings.keys_file))
            loops.append(tasks.spawn(sources.follow_file(path)))
        if tokens:
            await tokens.start()
            loops.append(tasks.spawn(tokens.follow()))
        if redis is None:
            keyring.open()
        else:
            from inferbus.bus.nats.key_mark import NatsKeyMark  # `serve` loads no NATS client

            await sources.read_redis(store := KeyStore(redis), redis)
            mark = NatsKeyMark(cast("NatsBus", bus).storage_link)
            following = sources.follow_redis(store, redis), sources.follow_mark(mark, store, redis), limiter.run()
            loops += map(tasks.spawn, following)
        yield Tenancy(keyring, accounts, limiter)
    finally:
        await tasks.end_loops(*loops)
        await limiter.close()


async def warn_of_open_ports(settings: FrontendSettings, keyring: Keyring) -> None:
    await tasks.poll_until(lambda: keyring.is_known, math.inf, POLL_S)
    public = {protocol for protocol, address in addresses_of(settings).items() if _is_public(address.host)}
    if not keyring.is_closed and public & {"http", "grpc"}:
        log.warning(
            "there are no keys, so anyone who reaches this server may call it; --require-keys would refuse them"
        )
    if keyring.is_closed and "metrics" in public and not settings.metrics_require_key:
        log.warning(
            "the metrics port needs no key, and names every tenant and model; "
            "keep tenants from reaching it, or give --metrics-require-key"
        )


def _is_public(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host != "localhost"


def tls_of(settings: Access) -> dict[str, Tls]:
    """By protocol."""
    chosen = {}
    for protocol in ("http", "grpc"):
        if files := settings.tls_files(protocol):
            chosen[protocol] = Tls(protocol, TlsFiles(*files))
        elif getattr(settings, f"{protocol}_server_cert"):
            log.warning("--%s-server-cert has no effect without --%s-use-ssl", protocol, protocol)
    return chosen

"""Keeps a gateway's keys and limits current, from a file, from Redis, or from both."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from inferbus.errors import InferError, SetupError
from inferbus.registry.base import Registry
from inferbus_gateway.access.key_file import read_book
from inferbus_gateway.access.key_store import KeyStore
from inferbus_gateway.access.keyring import Keyring
from inferbus_gateway.access.records import Book, Quota

log = logging.getLogger(__name__)

POLL_S = 0.25
MAY_REOPEN = (
    "Unless its gateways have --require-keys, a cluster that stops and loses Redis's data comes back open to everyone, "
    "as `inferbus up` does without --data-dir."
)

# An order, because workers keep those too. So a wipe of Redis opens no gateway while any process remembers.
_CLOSED = "keys-required"


class KeySources:
    def __init__(self, keyring: Keyring, set_limits: Callable[[Mapping[str, Quota]], None]) -> None:
        self._keyring = keyring
        self._set_limits = set_limits
        self._in_file = self._in_redis = Book()
        self._file_state: object = None

    def read_file(self, path: Path) -> None:
        """Raises `SetupError`, but only once for one state of the file."""
        self._keyring.close()
        try:
            found = path.stat()
            state: object = (found.st_ino, found.st_size, found.st_ctime_ns)
        except OSError as error:
            state = error.errno
        if state != self._file_state:
            self._file_state = state
            self._in_file = read_book(path)
            self._apply()

    async def follow_file(self, path: Path) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            try:
                self.read_file(path)
            except SetupError as error:
                log.error("%s; using the last keys that could be read", error)

    async def follow_redis(self, store: KeyStore, registry: Registry) -> None:
        registry.on_change.append(lambda: self._close() if _CLOSED in registry.catalog.orders else None)
        while True:
            await asyncio.sleep(POLL_S)
            await self.read_redis(store, registry)

    async def read_redis(self, store: KeyStore, registry: Registry) -> None:
        with contextlib.suppress(InferError):  # the registry says so when Redis is away
            await self._read_redis(store, registry)

    async def _read_redis(self, store: KeyStore, registry: Registry) -> None:
        if await store.refresh():
            self._in_redis = store.book()
            self._apply()
        if store.has_had_keys or _CLOSED in registry.catalog.orders:
            self._close()
        self._keyring.open()
        if store.has_had_keys and _CLOSED not in registry.catalog.orders:
            await registry.put_order(_CLOSED, "true")

    def _close(self) -> None:
        if not self._keyring.is_closed:  # so no flag demands keys, and only Redis does
            log.warning("every caller needs a key. %s", MAY_REOPEN)
        self._keyring.close()

    def _apply(self) -> None:
        self._keyring.replace([*self._in_file.keys, *self._in_redis.keys])
        self._set_limits(self._in_file.limits | self._in_redis.limits)

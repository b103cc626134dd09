"""Keeps a gateway's keys and limits current, from a file, from Redis, or from both.

A cluster's gateway is open only after both Redis and NATS have said that there never were keys.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from inferbus.bus.base import KeyMark
from inferbus.registry.base import Registry
from inferbus.registry.orders import KEYS_REQUIRED
from inferbus.system.errors import InferError, SetupError
from inferbus_gateway.access.guard import Keyring
from inferbus_gateway.access.key_file import read_access_config
from inferbus_gateway.access.key_store import KeyStore
from inferbus_gateway.access.records import AccessConfig, Quota

log = logging.getLogger(__name__)

POLL_S = 0.25
FIRST_POLL_S = 0.02  # for NATS, while the gateway's start waits for it
MARK_EVERY_S = 5  # how often a gateway makes sure that NATS agrees with Redis


class KeySources:
    def __init__(self, keyring: Keyring, set_limits: Callable[[Mapping[str, Quota]], None]) -> None:
        self._keyring = keyring
        self._set_limits = set_limits
        self._in_file = self._in_redis = AccessConfig()
        self._file_state: object = None
        self._learned = 0
        self._redis_is_read = False  # by the last attempt
        self._owes_order = False  # NATS has the mark, and Redis may have lost its own
        self._owes_advice = False  # no flag demands keys, so the operator may not expect it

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
            self._in_file = read_access_config(path)
            self._apply()

    async def follow_file(self, path: Path) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            try:
                self.read_file(path)
            except SetupError as error:
                log.error("%s; using the last keys that could be read", error)

    async def follow_redis(self, store: KeyStore, registry: Registry) -> None:
        registry.on_change.append(lambda: self._close() if KEYS_REQUIRED in registry.catalog.orders else None)
        while True:
            await asyncio.sleep(POLL_S)
            await self.read_redis(store, registry)

    async def read_redis(self, store: KeyStore, registry: Registry) -> None:
        owed_advice = self._owes_advice  # a first key is in Redis before any mark of it
        try:
            await self._read_redis(store, registry)
        except InferError:  # the registry says so when Redis is away
            self._redis_is_read = False
            return
        self._redis_is_read = True
        if owed_advice:
            self._owes_advice = False
            if not store.has_had_keys:
                log.warning(
                    "this cluster demands keys and Redis holds none, so every caller is refused. Make keys with "
                    "`inferbus keys create`, or go without with `inferbus keys open` and a restart"
                )

    async def follow_mark(self, mark: KeyMark, store: KeyStore, registry: Registry) -> None:
        """A loop of its own, so that a silent NATS delays no revocation."""
        set_at, read_at, reported = -math.inf, -math.inf, False
        while True:
            try:
                if store.has_had_keys or KEYS_REQUIRED in registry.catalog.orders:
                    if time.monotonic() > set_at + MARK_EVERY_S:
                        await mark.set()
                        set_at = time.monotonic()
                elif not self._keyring.is_closed:
                    is_unsure = not (self._keyring.is_known and self._redis_is_read)
                    if is_unsure or time.monotonic() > read_at + MARK_EVERY_S:
                        await self._read_mark(mark)
                        read_at = time.monotonic()
                reported = False
            except InferError as error:
                if mark.connected and not reported:  # or else the link says so
                    log.warning("%s; trying again", error)
                    reported = True
            is_starting = not self._keyring.is_known and self._redis_is_read and not reported
            await asyncio.sleep(FIRST_POLL_S if is_starting else POLL_S)

    async def _read_mark(self, mark: KeyMark) -> None:
        if await mark.is_set():
            self._owes_order = True
            self._close()
        elif self._redis_is_read:
            self._keyring.open()

    async def _read_redis(self, store: KeyStore, registry: Registry) -> None:
        try:
            await store.refresh()
        finally:  # a Redis that refuses writes may have been read all the same
            if store.has_had_keys:
                self._close()
            if store.learned != self._learned:
                self._learned, self._in_redis = store.learned, store.access_config()
                self._apply()
        if not registry.is_read:
            await registry.refresh()
        if KEYS_REQUIRED in registry.catalog.orders:
            self._close()
            self._owes_order = False
        elif store.has_had_keys or self._owes_order:
            await registry.put_order(KEYS_REQUIRED, "true")

    def _close(self) -> None:
        if not self._keyring.is_closed:
            log.info("every caller needs a key")
            self._owes_advice = True
        self._keyring.close()

    def _apply(self) -> None:
        self._keyring.replace([*self._in_file.keys, *self._in_redis.keys])
        self._set_limits(self._in_file.limits | self._in_redis.limits)

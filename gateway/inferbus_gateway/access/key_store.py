"""A cluster's keys and limits, in Redis.

Nothing is ever removed, and of two forms of an entry the one with the higher stamp stands. So every gateway can put
back its own copy after a wipe or a restored backup, in any order, and a revoked key stays revoked.
"""

import logging
import secrets
import time
from collections.abc import Mapping
from typing import Any

import pydantic

from inferbus.registry.base import ScriptRunner
from inferbus_gateway.access.records import FORMAT, AccessConfig, Key, Quota, describe

log = logging.getLogger(__name__)

PREFIX = f"{{inferbus:v{FORMAT}}}:access"
ENTRIES_KEY = f"{PREFIX}:entries"
_KEYS = (ENTRIES_KEY, f"{PREFIX}:revision")
_KEY, _LIMITS = "key:", "limits:"
_STAMP_DIGITS = 16  # of microseconds, before an entry's JSON; so the texts compare as their stamps do
_PUT_AT_ONCE = 500
_FORGOTTEN = "null"  # in place of a key's JSON, once an operator has opened the cluster again

# ARGV: the reader's revision. Gives Redis's, and the entries unless they are the same.
_READ = """
local revision = redis.call('GET', KEYS[2]) or ''
if revision == ARGV[1] then return {revision} end
return {revision, redis.call('HGETALL', KEYS[1])}
"""

# ARGV: a new revision, then fields and entries
_PUT = f"""
local function stamp(entry) return tonumber(string.sub(entry or '', 1, {_STAMP_DIGITS})) or -1 end
for i = 2, #ARGV, 2 do
    if stamp(ARGV[i + 1]) > stamp(redis.call('HGET', KEYS[1], ARGV[i])) then
        redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
        redis.call('SET', KEYS[2], ARGV[1])
    end
end
"""


class KeyStore:
    """A call that cannot reach Redis raises `InferError`."""

    def __init__(self, registry: ScriptRunner) -> None:
        self._registry = registry
        self._revision = b"unread"
        self._entries: dict[str, str] = {}
        self._records: dict[str, Key | Quota] = {}
        self.learned = 0  # how many entries have been read
        self.has_had_keys = False  # even one that this release cannot read counts

    def access_config(self) -> AccessConfig:
        keys = [record for record in self._records.values() if isinstance(record, Key)]
        limits = {name.removeprefix(_LIMITS): each for name, each in self._records.items() if isinstance(each, Quota)}
        return AccessConfig.model_construct(keys=keys, limits=limits)

    async def refresh(self) -> None:
        """Learn what Redis has, and give it what it lacks."""
        revision, *changed = await self._run(_READ, self._revision)
        if not changed:
            return
        texts = [text.decode(errors="replace") for text in changed[0]]
        stored = dict(zip(texts[::2], texts[1::2], strict=True))
        for field, entry in stored.items():
            if _stamp(entry) > _stamp(self._entries.get(field, "")):
                self._learn(field, entry)
        self.has_had_keys = bool(self._key_fields())
        await self._put({f: entry for f, entry in self._entries.items() if _stamp(entry) > _stamp(stored.get(f, ""))})
        self._revision = revision

    async def save(self, access_config: AccessConfig) -> None:
        """Store what differs from the last reading."""
        records: dict[str, Key | Quota] = {_LIMITS + tenant: quota for tenant, quota in access_config.limits.items()}
        records |= {
            _KEY + key.sha256: key for key in access_config.keys
        }  # last, so that no key is ever without its limits
        entries = {}
        for field, record in records.items():
            if record != self._records.get(field):
                entries[field] = self._stamped(field, record.model_dump_json(exclude_none=True))
        await self._put(entries)

    async def forget_keys(self) -> None:
        """Those of the last reading no longer count as keys that the cluster has had."""
        await self._put({field: self._stamped(field, _FORGOTTEN) for field in self._key_fields()})

    def _key_fields(self) -> list[str]:
        keys = (field for field in self._entries if field.startswith(_KEY))
        return [field for field in keys if self._entries[field][_STAMP_DIGITS:] != _FORGOTTEN]

    def _stamped(self, field: str, text: str) -> str:
        stamp = max(time.time_ns() // 1000, _stamp(self._entries.get(field, "")) + 1)
        return f"{stamp:0{_STAMP_DIGITS}}{text}"

    def _learn(self, field: str, entry: str) -> None:
        self._entries[field] = entry
        self.learned += 1
        if entry[_STAMP_DIGITS:] == _FORGOTTEN:
            self._records.pop(field, None)
            return
        try:
            kind = Key if field.startswith(_KEY) else Quota
            self._records[field] = kind.model_validate_json(entry[_STAMP_DIGITS:])
        except pydantic.ValidationError as error:
            self._records.pop(field, None)
            log.warning("ignoring the entry %r of the keys in Redis: %s", field, describe(error))

    async def _put(self, entries: Mapping[str, str]) -> None:
        flat = [text for pair in entries.items() for text in pair]
        for start in range(0, len(flat), 2 * _PUT_AT_ONCE):
            await self._run(_PUT, secrets.token_hex(8), *flat[start : start + 2 * _PUT_AT_ONCE])

    async def _run(self, script: str, *arguments: str | bytes) -> Any:
        return await self._registry.run(script, *arguments, keys=_KEYS)


def _stamp(entry: str) -> int:
    digits = entry[:_STAMP_DIGITS]
    return int(digits) if digits.isascii() and digits.isdigit() else -1

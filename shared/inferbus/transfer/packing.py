"""Packs a value that holds huge bytes as msgpack, a step at a time. The library would hold the GIL for all of it."""

import asyncio
from collections.abc import Iterator

import msgspec

from inferbus.system.mappings import new_mapping

STEP_BYTES = 2 * 2**20

_BIN32, _ARRAY32, _MAP32 = b"\xc6", b"\xdd", b"\xdf"


async def pack_in_steps(value: object, size: int) -> bytes | memoryview:
    """`size` is about that of the bytes in the value's lists, dicts and structs."""
    if size <= 4 * STEP_BYTES:
        return msgspec.msgpack.encode(value)
    parts = [memoryview(part) for part in _parts_of(msgspec.to_builtins(value, builtin_types=(bytes, memoryview)))]
    packed, at, rested_at = memoryview(new_mapping(-1, sum(map(len, parts)), private=True)), 0, 0
    for step in (part[start : start + STEP_BYTES] for part in parts for start in range(0, len(part), STEP_BYTES)):
        packed[at : at + len(step)] = step
        if (at := at + len(step)) - rested_at >= STEP_BYTES:
            rested_at = at
            await asyncio.sleep(0)
    return packed


def _parts_of(value: object) -> Iterator[bytes | memoryview]:
    if isinstance(value, bytes | memoryview):
        yield from (_BIN32 + len(value).to_bytes(4), value)
    elif isinstance(value, list):
        yield _ARRAY32 + len(value).to_bytes(4)
        for item in value:
            yield from _parts_of(item)
    elif isinstance(value, dict):
        yield _MAP32 + len(value).to_bytes(4)
        for key, item in value.items():
            yield from (msgspec.msgpack.encode(key), *_parts_of(item))
    else:
        yield msgspec.msgpack.encode(value)

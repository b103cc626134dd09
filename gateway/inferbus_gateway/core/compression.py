"""Inflates request bodies, up to a limit, and deflates responses."""

import asyncio
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache

from inferbus.protocol.tensors import Buffer
from inferbus.system.errors import Code, InferError, invalid, quoted

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_STEP_BYTES = 2**20
_INPUT_STEP_BYTES = 2**18  # zlib copies the input that it has not used, at every step
_OFFER = re.compile(rb"\s*(gzip|deflate|identity)\s*(?:;\s*q\s*=\s*([01](?:\.\d*)?)\s*)?")


def inflated_pieces(data: Buffer, encoding: str, limit_bytes: int, step_bytes: int = _STEP_BYTES) -> Iterator[bytes]:
    if encoding not in _WINDOW_BITS:
        raise invalid(f"the request is compressed as {quoted(encoding)}; expected gzip or deflate")
    inflater, rest, size = zlib.decompressobj(_WINDOW_BITS[encoding]), memoryview(data), 0
    try:
        while not inflater.eof:
            if not (given := inflater.unconsumed_tail or rest[:0]):
                given, rest = rest[:_INPUT_STEP_BYTES], rest[_INPUT_STEP_BYTES:]
            if piece := inflater.decompress(given, step_bytes):
                if (size := size + len(piece)) > limit_bytes:
                    raise too_large(f"more than {limit_bytes} bytes once inflated", limit_bytes, "--max-inflated-bytes")
                yield piece
            elif not given:
                break
    except zlib.error as error:
        raise invalid(f"the request is marked as {encoding}, but is not: {error}") from None
    if not inflater.eof or inflater.unused_data or rest:
        raise invalid(f"the request is marked as {encoding}, but is cut short or has bytes after its end")


def inflate_if_small(data: Buffer, encoding: str, limit_bytes: int, small_bytes: int) -> bytes | None:
    if len(data) > small_bytes:
        return None
    inflated = b""
    for piece in inflated_pieces(data, encoding, limit_bytes, small_bytes + 1):
        if len(inflated := inflated + piece) > small_bytes:
            return None
    return inflated


@lru_cache(64)
def best_encoding(accepted: bytes) -> str:
    """Choose from an Accept-Encoding header. An empty name means none."""
    offers = [match for offer in accepted.lower().split(b",") if (match := _OFFER.fullmatch(offer))]
    weights = {offer[1].decode(): float(offer[2] or 1) for offer in offers}
    best = max(weights, key=weights.__getitem__, default="")
    return best if best in _WINDOW_BITS and weights[best] else ""


def deflate(parts: Iterable[Buffer], encoding: str) -> list[Buffer]:
    deflater = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOW_BITS[encoding])
    return [*map(deflater.compress, parts), deflater.flush()]


async def deflate_in_steps(parts: Iterable[Buffer], encoding: str) -> list[Buffer]:
    """In short steps, since zlib holds the GIL while it joins its output, and others need the threads too."""
    deflater = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOW_BITS[encoding])
    steps = (memoryview(part)[at : at + _STEP_BYTES] for part in parts for at in range(0, len(part), _STEP_BYTES))
    return [*[await asyncio.to_thread(deflater.compress, step) for step in steps], deflater.flush()]


def too_large(size: str, limit_bytes: int, flag: str = "--max-request-bytes") -> InferError:
    return InferError(Code.RESOURCE_EXHAUSTED, f"the request has {size}; the limit, {flag}, is {limit_bytes}")

"""Inflates request bodies, up to a limit, and deflates responses."""

import re
import zlib
from collections.abc import Iterable
from functools import lru_cache

from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.tensors import Buffer

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_STEP_BYTES = 4 * 2**20
_OFFER = re.compile(rb"\s*(gzip|deflate|identity)\s*(?:;\s*q\s*=\s*([01](?:\.\d*)?)\s*)?")


def inflate(data: Buffer, encoding: str, limit_bytes: int) -> memoryview:
    if encoding not in _WINDOW_BITS:
        raise invalid(f"the request is compressed as {quoted(encoding)}; expected gzip or deflate")
    inflater, inflated = zlib.decompressobj(_WINDOW_BITS[encoding]), bytearray()
    try:
        while not inflater.eof and (piece := inflater.decompress(data, _STEP_BYTES)):
            inflated += piece
            data = inflater.unconsumed_tail
            if len(inflated) > limit_bytes:
                raise too_large(f"more than {limit_bytes} bytes once inflated", limit_bytes, "--max-inflated-bytes")
    except zlib.error as error:
        raise invalid(f"the request is marked as {encoding}, but is not: {error}") from None
    if not inflater.eof or inflater.unused_data:
        raise invalid(f"the request is marked as {encoding}, but is cut short or has bytes after its end")
    return memoryview(inflated)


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


def too_large(size: str, limit_bytes: int, flag: str = "--max-request-bytes") -> InferError:
    return InferError(Code.RESOURCE_EXHAUSTED, f"the request has {size}; the limit, {flag}, is {limit_bytes}")

import gzip
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.system.errors import InferError
from inferbus_gateway.core.compression import (
    best_encoding,
    deflate,
    deflate_in_steps,
    inflate_if_small,
    inflated_pieces,
)


def inflate(*arguments):
    return b"".join(inflated_pieces(*arguments))


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [
        (b"gzip, deflate", "gzip"),
        (b"br, DEFLATE", "deflate"),
        (b"gzip;q=0.5, deflate ; q=0.8", "deflate"),
        (b"gzip;q=0.5, identity", ""),
        (b"gzip;q=0", ""),
        (b"gzip;q=high", ""),
        (b"br, x-gzipped", ""),
    ],
)
def test_the_heaviest_encoding_that_we_know_is_chosen(accepted, chosen):
    assert best_encoding(accepted) == chosen


@given(st.lists(st.sampled_from([b"gzip", b"deflate", b";q=", b"0", b"1", b".", b",", b" ", b"\xff"])).map(b"".join))
def test_any_header_gives_an_encoding_that_it_names_or_none(accepted):
    assert best_encoding(accepted).encode() in accepted


@given(st.lists(st.binary()), st.sampled_from(["gzip", "deflate"]))
def test_what_is_deflated_inflates_again_at_exactly_the_limit(parts, encoding):
    whole = b"".join(parts)
    assert inflate(b"".join(deflate(parts, encoding)), encoding, len(whole)) == whole


async def test_a_large_body_deflates_and_inflates_in_steps():
    whole = random.Random(1).randbytes(1_500_000) + bytes(3_000_000)
    deflated = b"".join(await deflate_in_steps([whole[:7], b"", whole[7:]], "gzip"))
    pieces = list(inflated_pieces(deflated, "gzip", len(whole)))
    assert gzip.decompress(deflated) == b"".join(pieces) == whole
    assert max(map(len, pieces)) <= 2**20


def test_only_a_body_that_is_small_once_inflated_is_inflated_at_once():
    assert [inflate_if_small(gzip.compress(bytes(size)), "gzip", 999, 100) for size in (100, 101)] == [bytes(100), None]


@pytest.mark.parametrize(
    ("body", "encoding", "words"),
    [
        (gzip.compress(bytes(11), mtime=0), "gzip", "more than 10 bytes"),
        (gzip.compress(b"a", mtime=0)[:-1], "gzip", "cut short"),
        (gzip.compress(b"a", mtime=0) + b"more", "gzip", "after its end"),
        (b"plain", "deflate", "but is not"),
        (b"", "br", "expected gzip or deflate"),
    ],
    ids=range(5),
)
def test_a_bad_body_is_told_why(body, encoding, words):
    with pytest.raises(InferError, match=words):
        inflate(body, encoding, 10)

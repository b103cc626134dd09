import numpy as np
import pytest

from inferbus.errors import Code, InferError
from inferbus.memory.pool import Pool


def test_memory_is_filled_again_once_its_last_reader_has_gone():
    pool = Pool()
    pool.share(b"first")
    assert bytes(pool.allocate(5).view()) == b"first"


def test_memory_is_never_reused_under_an_array():
    pool = Pool()
    array = np.frombuffer(pool.share(b"first").view(), np.uint8)
    pool.share(b"other")
    assert array.tobytes() == b"first"


def test_spoiled_memory_is_discarded():
    pool = Pool()
    pool.share(b"first").lease.spoil()
    assert bytes(pool.allocate(5).view()) == bytes(5)


def test_a_full_pool_refuses_until_there_is_room():
    pool = Pool(limit_bytes=100)
    held = pool.allocate(60)
    with pytest.raises(InferError, match="--tensor-memory-bytes") as caught:
        pool.allocate(60)
    assert caught.value.code is Code.UNAVAILABLE
    del held
    assert len(pool.allocate(60)) == 60

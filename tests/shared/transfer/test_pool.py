import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol.segments import Segment
from inferbus.system.errors import Code, InferError
from inferbus.transfer.pool import POISON, POISON_VARIABLE, Pool

REUSED, NEW = bytes([POISON]) * 5, bytes(5)


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setenv(POISON_VARIABLE, "1")
    return Pool()


def next_block(pool, tenant="alice"):
    return bytes(pool.allocate(5, tenant).view())


def test_memory_is_filled_again_once_its_last_reader_has_gone(pool):
    pool.share(b"first", "alice")
    assert next_block(pool) == REUSED


def test_memory_is_never_reused_under_an_array(pool):
    array = np.frombuffer(pool.share(b"first", "alice").view(), np.uint8)
    pool.share(b"other", "alice")
    assert array.tobytes() == b"first"


@pytest.mark.parametrize(("releases", "expected"), [(0, NEW), (1, NEW), (2, REUSED)])
def test_memory_given_to_two_processes_is_reused_only_when_both_release_it(pool, releases, expected):
    segment = pool.share(b"first", "alice").segment
    segment.export_fd(), segment.export_fd()
    readers = segment.readers
    del segment
    assert (pool.leased_bytes, next_block(pool, "bob")) == (0, NEW)
    for _ in range(releases):
        readers.release()
    del readers
    assert next_block(pool) == expected


@pytest.mark.parametrize(("first", "second"), [("alice", "bob"), ("alice", ""), ("", "alice"), (None, None)])
def test_a_block_never_passes_to_another_tenant(pool, first, second):
    pool.share(b"first", first)
    assert next_block(pool, second) == NEW


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_memory_that_a_forked_child_may_read_is_not_reused(pool):
    held = pool.share(b"first", "alice")
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    del held
    assert next_block(pool) == NEW


@given(st.lists(st.tuples(st.sampled_from(["fill", "export", "drop", "release", "forget"]), st.integers(0, 9))))
def test_no_reader_ever_sees_its_bytes_change(steps):
    pool, owned, exported, silent = Pool(), [], [], []
    for number, (step, index) in enumerate(steps):
        if step == "fill":
            owned.append((pool.share(data := b"%05d" % number, "alice"), data))
        elif step == "export" and owned:
            segment, data = owned[index % len(owned)][0].segment, owned[index % len(owned)][1]
            exported.append((Segment.received(os.dup(segment.export_fd())).view(0, 5), data, segment.readers))
            del segment
        elif step == "drop" and owned:
            del owned[index % len(owned)]
        elif step == "release" and exported:
            exported.pop(index % len(exported))[2].release()
        elif step == "forget" and exported:
            silent.append(exported.pop(index % len(exported))[:2])
        assert all(bytes(each[0]) == each[1] for each in exported + silent)


def test_a_full_pool_refuses_until_there_is_room():
    pool = Pool(limit_bytes=100)
    held = pool.allocate(60, "")
    with pytest.raises(InferError, match="--tensor-memory-bytes") as caught:
        pool.allocate(60, "")
    assert caught.value.code is Code.UNAVAILABLE
    del held
    assert len(pool.allocate(60, "")) == 60

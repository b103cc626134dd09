import mmap
import random
import threading

import msgspec
import numpy as np

from inferbus.jobs.records import Content
from inferbus.jobs.rows import is_quick_to_read, pack_row
from inferbus.system import mappings
from inferbus.transfer.offload import Offload
from inferbus.transfer.packing import pack_in_steps
from inferbus_gateway.http.framing import ChunkedBody
from kit.processes import eventually

HUGE = random.Random(1).randbytes(1_000_003) * 35


def test_a_large_mapping_is_unmapped_by_another_thread_after_its_last_view(monkeypatch):
    closers = []

    def close(mapping):
        closers.append(threading.current_thread())
        mmap.mmap.close(mapping)

    monkeypatch.setattr(mappings._LargeMapping, "close", close)
    view = memoryview(mappings.new_mapping(-1, mappings.LARGE_BYTES, private=True))
    view[-1] = 7
    del view
    assert threading.current_thread() not in eventually(lambda: closers)


async def test_what_is_packed_in_steps_is_the_same_msgpack_value():
    packed = await pack_in_steps(Content([b"", [1, 2]], [memoryview(HUGE), b"x"]), len(HUGE))
    assert msgspec.msgpack.decode(packed, type=Content) == Content([b"", [1, 2]], [HUGE, b"x"])


def test_a_chunked_body_is_whole_after_it_has_outgrown_its_buffers():
    chunked, unread = ChunkedBody(), bytearray(b"%x\r\n" % len(HUGE))
    for start in range(0, len(HUGE), 700_000):
        unread += HUGE[start : start + 700_000]
        assert not chunked.take(unread)
    assert chunked.take(bytearray(b"\r\n0\r\n\r\n"))
    assert bytes(chunked.body) == HUGE


async def test_huge_bytes_come_back_whole_from_a_conversion():
    try:
        result = await (offload := Offload()).run("a", 1, list, (b"a", HUGE, b"b", HUGE[1:]))
    finally:
        offload.close()
    assert list(map(bytes, result)) == [b"a", HUGE, b"b", HUGE[1:]]


def test_only_a_row_of_long_lists_or_of_huge_size_is_slow_to_read():
    image = np.zeros(600_000, np.uint8)
    rows = [[1] * 1000, image, {"X": image, "N": 1}, image.tobytes(), {"X": image.tolist()}, HUGE]
    assert [is_quick_to_read(pack_row(row)) for row in rows] == [True, True, True, True, False, False]

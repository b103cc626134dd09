import asyncio
import itertools
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from inferbus.protocol.segments import view_of
from inferbus.system.errors import InferError
from inferbus.transfer.pool import Pool
from inferbus_gateway.access.identity import ANYONE
from inferbus_gateway.core.admission import Budget
from inferbus_gateway.grpc import frames, transport
from inferbus_gateway.grpc.fields import RAW_INPUT, field_head, fields_of
from inferbus_gateway.grpc.messages import MessageReader
from inferbus_gateway.grpc.protocol import framed


def new_reader(budget):
    context = SimpleNamespace(budget=budget, pool=Pool(2**30), limits=SimpleNamespace(request_bytes=2**20))
    return MessageReader(context, SimpleNamespace(identity=ANYONE, host="here"))


@given(st.lists(st.sampled_from([0, 1, 5000, 200_000, 300_000]), max_size=4), st.integers(3000, 700_000))
def test_messages_are_the_same_however_they_are_cut_and_count_until_they_are_taken(sizes, step):
    messages = [bytes([number + 1]) * size for number, size in enumerate(sizes)]
    reader = new_reader(budget := Budget(2**30))
    data = b"".join(map(framed, messages))
    for start in range(0, len(data), step):
        reader.feed(data[start : start + step])
        assert budget.used_bytes >= min(start + step, len(data)) - 4096
    assert [bytes(view_of(reader.take()[1])) for _ in messages] == messages
    assert (budget.used_bytes, reader.unfinished_bytes, len(reader.whole)) == (0, 0, 0)


def test_unfinished_messages_are_refused_past_the_budget_and_give_their_room_back():
    budget = Budget(500_000)
    first, second = new_reader(budget), new_reader(budget)
    first.feed(begun := framed(bytes(2**20))[:300_000])
    with pytest.raises(InferError, match="--max-total-queued-bytes"):
        second.feed(begun)
    first.clear()
    second.clear()
    assert budget.used_bytes == 0


async def test_a_connection_whose_calls_take_long_lets_the_loop_turn_between_them(monkeypatch):
    monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    accepted, socket = [], MagicMock(**{"is_closing.return_value": False, "get_write_buffer_size.return_value": 0})
    connection = transport.Http2Connection(MagicMock(), lambda stream, _: accepted.append(stream.id))
    connection.connection_made(socket)
    calls = [frames.frame(frames.HEADERS, frames.END_HEADERS, number, b"") for number in (1, 3, 5)]
    connection.data_received(frames.PREFACE + b"".join(calls))
    for expected in ([1], [1, 3], [1, 3, 5]):
        assert accepted == expected
        assert socket.resume_reading.called == (len(expected) == 3)
        await asyncio.sleep(0)


@given(st.text(), st.lists(st.integers(0, 20_000).map(bytes), max_size=4))
def test_a_messages_raw_tensors_are_found_where_the_library_put_them(name, raw):
    message = service_pb2.ModelInferRequest(model_name=name, raw_input_contents=raw).SerializeToString()
    found = [each for each in fields_of(message) if each.number == RAW_INPUT]
    assert [message[each.value_start : each.end] for each in found] == raw
    assert [message[each.start : each.value_start] for each in found] == [field_head(RAW_INPUT, len(x)) for x in raw]


@given(st.binary() | st.lists(st.sampled_from(b"\x3a\x0a\x00\x01\x80\xff")).map(bytes))
def test_any_bytes_are_fields_that_follow_one_another(data):
    end = 0
    for field in fields_of(data):
        assert end == field.start < field.value_start <= min(field.end, len(data))
        end = field.end

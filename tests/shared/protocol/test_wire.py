import contextlib

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol import wire
from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError
from inferbus.transfer.pool import Pool

numbers = st.integers(-(2**63), 2**63 - 1)
tensors = st.builds(Tensor, st.text(), st.text(), st.lists(numbers, max_size=4).map(tuple), st.binary())
scalars = st.one_of(st.text(), numbers, st.booleans(), st.floats(allow_nan=False))
anything = st.recursive(st.one_of(scalars, st.none(), st.binary()), lambda inner: st.lists(inner, max_size=8))


def entries_of(message):
    return wire.unpack(message, wire.Envelope).entries


@given(st.lists(tensors, max_size=3), st.none() | numbers, st.text(), st.dictionaries(st.text(), scalars, max_size=3))
def test_a_request_survives_the_wire(inputs, version, request_id, parameters):
    request = Request("m", inputs, version, ("Y",), request_id, parameters, 5.0)
    (entry,) = entries_of(wire.pack_envelope("me", [wire.pack_request(7, request, inputs)]))
    assert wire.read_request("m", entry) == (7, request)


def test_version_1_reads_as_documented_and_ignores_later_fields():
    message = msgpack.packb([1, "me", [[7, [["X", "UINT8", [2], b"ab", "later"]]]], False, "later"])
    assert wire.read_request("m", *entries_of(message)) == (7, Request("m", [Tensor("X", "UINT8", (2,), b"ab")]))


def test_version_1_writes_as_documented():
    reply = Reply([Tensor("Y", "UINT8", (2,), b"ab")], 3, parameters={"a": 1})
    failure = Reply.failure(InferError(Code.NOT_FOUND, "why"))
    entries = [wire.pack_reply(number, each, each.outputs, None) for number, each in enumerate([reply, failure])]
    version, sender, (answered, failed), *_ = msgpack.unpackb(wire.pack_envelope("me", entries))
    assert (version, sender) == (1, "me")
    assert answered[:7] == [0, None, [["Y", "UINT8", [2], b"ab"]], 3, None, False, [0, 0, 0]]
    assert answered[7:11] == [0, True, False, {"a": 1}]
    assert failed[:3] == [1, [5, "why"], []]


def test_a_small_part_of_shared_memory_travels_as_its_bytes():
    part = Pool().share(b"abcdef", "").part(2, 3)
    assert msgpack.unpackb(wire.pack(Tensor("X", "UINT8", (3,), part)))[3] == b"cde"


def test_a_malformed_request_fails_alone():
    bad, good = (wire.read_request("m", raw) for raw in entries_of(msgpack.packb([1, "me", [[1, "oops"], [2, []]]])))
    assert (bad[0], bad[1].code) == (1, Code.INVALID_ARGUMENT)
    assert good == (2, Request("m", []))


@pytest.mark.parametrize("sender", ["", "a.b.c", "a.", ".a", "a.*", "a b", ">", "a\n", "x" * 65])
def test_a_sender_cannot_name_another_subject(sender):
    with pytest.raises(wire.MalformedError):
        entries_of(msgpack.packb([1, sender, []]))


@given(st.binary() | anything.map(msgpack.packb) | anything.map(lambda entry: msgpack.packb([1, "me", [[0, entry]]])))
def test_any_bytes_give_a_request_an_error_or_malformed(message):
    with contextlib.suppress(wire.MalformedError):
        for entry in entries_of(message):
            assert isinstance(wire.read_request("m", entry)[1], Request | InferError)
            assert isinstance(wire.read_reply(entry)[1], Reply)


@given(st.lists(st.binary(max_size=30)), st.integers(1, 5), st.integers(1, 40))
def test_groups_keep_every_entry_in_order_and_within_limits(entries, max_entries, max_bytes):
    groups = [entries[group] for group in wire.in_groups(entries, max_entries, max_bytes)]
    assert [entry for group in groups for entry in group] == entries
    assert all(
        len(group) == 1 or (0 < len(group) <= max_entries and len(b"".join(group)) <= max_bytes) for group in groups
    )

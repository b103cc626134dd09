"""What BLS calls show of the versions that answered them, and what a file or job makes of that."""

import pytest

from inferbus.protocol.messages import PINS, Pin, Reply, Request
from inferbus.protocol.pins import MIXED, UNKNOWN, as_parameter, called_by, extended, is_refusal, merged, refusal
from inferbus.system.errors import InferError, invalid

OLD, NEW = Pin(1, "old"), Pin(1, "new")


def test_two_versions_that_answer_one_request_spoil_it_but_a_failed_try_does_not():
    assert merged({"a": OLD, "b": UNKNOWN, "c": OLD}, {"a": NEW, "b": NEW, "c": UNKNOWN}) == {
        "a": MIXED,
        "b": NEW,
        "c": OLD,
    }


def test_a_call_that_no_version_owns_up_to_is_unknown_unless_it_was_pinned():
    pinned = Request("m", [], parameters={PINS: as_parameter("m", {"m": OLD})})
    assert called_by(pinned, Reply([])) == {}
    assert called_by(Request("m", []), Reply([])) == called_by(pinned, Reply.failure(invalid("no"))) == {"m": UNKNOWN}
    assert called_by(pinned, Reply.failure(refusal("m", OLD))) == {"m": MIXED}


def test_pins_grow_by_what_is_called_and_never_change():
    pins = {"a": OLD}
    assert extended(pins, {"a": OLD, "b": UNKNOWN}) is pins
    assert extended(pins, {"b": NEW}) == {"a": OLD, "b": NEW}
    for called in ({"a": NEW}, {"b": MIXED}):
        with pytest.raises(InferError) as raised:
            extended(pins, called)
        assert is_refusal(raised.value)

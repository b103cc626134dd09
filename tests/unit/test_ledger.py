"""A chaos run must be able to fail."""

import pytest

from inferbus_loadtest.chaos.calls import Outcome, judge
from inferbus_loadtest.chaos.faults import Fault
from inferbus_loadtest.chaos.ledger import add_up
from inferbus_loadtest.chaos.traffic import Entry


class Member:
    name = "it"


HIT, SPARED = Member(), Member()


@pytest.mark.parametrize(
    ("answers", "errors", "outcome"),
    [
        ([b"a", b"b"], [], Outcome.RIGHT),
        ([b"a"], ["lost"], Outcome.ERROR),
        ([b"b", b"a"], [], Outcome.WRONG),
        ([b"b"], ["lost"], Outcome.WRONG),
        ([b"a", b"b", b"c"], [], Outcome.WRONG),
        ([b"a", b"a", b"b"], [], Outcome.DUPLICATED),
        ([], ["lost", "lost"], Outcome.DUPLICATED),
        ([b"a"], [], Outcome.UNANSWERED),
    ],
)
def test_answers_are_held_against_those_expected(answers, errors, outcome):
    assert judge(answers, errors, [b"a", b"b"])[0] is outcome


@pytest.mark.parametrize(
    ("role", "entry", "allowed"),
    [
        ("worker", Entry("streamed", HIT, 99, 101, Outcome.ERROR, ""), True),
        ("worker", Entry("streamed", HIT, 98, 99, Outcome.ERROR, ""), False),
        ("worker", Entry("streamed", HIT, 119, 119, Outcome.ERROR, ""), False),
        ("gateway", Entry("plain", HIT, 119, 119, Outcome.ERROR, ""), False),
        ("worker", Entry("sequence", HIT, 99, 101, Outcome.WRONG, ""), False),
        ("worker", Entry("plain", HIT, 99, 101, Outcome.ERROR, ""), False),
        ("gateway", Entry("plain", HIT, 99, 101, Outcome.ERROR, ""), True),
        ("gateway", Entry("plain", SPARED, 99, 101, Outcome.ERROR, ""), False),
        ("worker", Entry("plain", HIT, 99, 111, Outcome.RIGHT, ""), False),
        ("nats", Entry("plain", HIT, 99, 111, Outcome.RIGHT, ""), True),
    ],
)
def test_only_the_promised_errors_and_stalls_are_allowed(role, entry, allowed):
    assert (not add_up([entry], [Fault("kill", role, HIT, 8, began_at=100, healed_at=108)])["broken"]) == allowed

"""A chaos run must be able to fail."""

import asyncio
from types import SimpleNamespace

import pytest

from inferbus_loadtest.chaos import scenarios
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


@pytest.mark.parametrize(
    ("first", "later", "running", "broken"),
    [
        (Outcome.WRONG, Outcome.RIGHT, True, "an answer was wrong"),
        (Outcome.ERROR, Outcome.ERROR, True, "nothing was answered"),
        (Outcome.RIGHT, Outcome.RIGHT, False, "it has died"),
    ],
)
async def test_an_overload_run_can_fail(monkeypatch, first, later, running, broken):
    outcomes = iter([first])

    class Line:
        def __init__(self, port):
            pass

        async def ask(self, *_, **__):
            return await asyncio.sleep(0.05, (next(outcomes, later), ""))

        async def close(self):
            pass

    monkeypatch.setattr(scenarios, "Line", Line)
    monkeypatch.setattr(scenarios, "_CAPACITY_S", 0.05)
    members = [SimpleNamespace(name="it", port=0, running=running)]
    cluster = SimpleNamespace(gateways=members, members=members, memory_and_files=lambda: (1, 1))
    assert broken in (await scenarios.overloaded(cluster, print, 0.1, 1))["broken"]

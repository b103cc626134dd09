from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from inferbus.protocol.messages import Request
from inferbus_workers.ensemble import grouping
from inferbus_workers.repository.signature import Accepted

ONE_ROW, OTHER_SHAPE, THREE_ROWS = Accepted((), 1, "a"), Accepted((), 1, "b"), Accepted((), 3, "a")


class Rig:
    """A grouper for groups of four rows, whose clocks and timers the test moves."""

    def __init__(self, monkeypatch):
        self.now_ns, self.worked_ns, self.started, self.ends, self.loop = 10**9, 0, [], [], Mock()
        monkeypatch.setattr(grouping, "asyncio", SimpleNamespace(get_running_loop=lambda: self.loop))
        monkeypatch.setattr(grouping, "time", SimpleNamespace(thread_time_ns=lambda: self.worked_ns))
        self.grouper = grouping.Grouper(lambda: 4, self.start)

    def start(self, accepted, members, on_end):
        self.started.append("".join(delivery.request.id for delivery, _ in members))
        self.ends.append(on_end)

    def offer(self, ids, accepted=ONE_ROW, **fields):
        for each in ids:
            self.grouper.add(SimpleNamespace(request=Request("m", [], id=each, **fields)), accepted, self.now_ns)

    def ring(self):
        """Run the latest timer, and give its delay."""
        delay_s, callback = self.loop.call_later.call_args.args
        callback()
        return delay_s


@pytest.fixture
def rig(monkeypatch):
    return Rig(monkeypatch)


def test_a_full_group_starts_at_once_and_the_rest_with_the_turn(rig):
    rig.offer("abcdef")
    assert rig.started == ["abcd"]
    assert (rig.ring(), rig.started) == (0, ["abcd", "ef"])


def test_only_like_requests_travel_together(rig):
    rig.offer("a"), rig.offer("b", OTHER_SHAPE), rig.offer("c", parameters={"k": 1})
    rig.offer("d", parameters={"k": True}), rig.offer("e"), rig.offer("f", parameters={"k": 1})
    rig.ring()
    assert rig.started == ["ae", "b", "cf", "d"]


def test_large_background_and_traced_requests_start_at_once_as_groups_of_one(rig):
    rig.offer("ab", THREE_ROWS), rig.offer("cd", background=True), rig.offer("ef", trace=Mock())
    assert rig.started == list("abcdef")


@pytest.mark.parametrize(("busy_share", "delay_s"), [(0.2, 0), (0.9, grouping.MAX_WAIT_S)])
def test_only_a_busy_worker_waits_for_the_group_ahead(rig, busy_share, delay_s):
    rig.worked_ns = busy_share * rig.now_ns
    rig.offer("ab")
    assert rig.ring() == 0
    rig.offer("cd")
    assert rig.loop.call_later.call_args.args[0] == delay_s
    rig.ends[0]()
    assert rig.started == ["ab", "cd"]

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from inferbus.protocol.messages import Request
from inferbus_workers.ensemble import grouping
from inferbus_workers.repository.signature import Accepted

ONE_ROW, OTHER_SHAPE, THREE_ROWS = Accepted((), 1, "a"), Accepted((), 1, "b"), Accepted((), 3, "a")


class Yard:
    """A depot for convoys of four rows, whose clocks and timers the test moves."""

    def __init__(self, monkeypatch):
        self.now_ns, self.worked_ns, self.left, self.ends, self.loop = 10**9, 0, [], [], Mock()
        monkeypatch.setattr(grouping, "asyncio", SimpleNamespace(get_running_loop=lambda: self.loop))
        monkeypatch.setattr(grouping, "time", SimpleNamespace(thread_time_ns=lambda: self.worked_ns))
        self.depot = grouping.Depot(lambda: 4, self.depart)

    def depart(self, accepted, members, on_end):
        self.left.append("".join(delivery.request.id for delivery, _ in members))
        self.ends.append(on_end)

    def offer(self, ids, accepted=ONE_ROW, **fields):
        requests = [Request("m", [], id=each, **fields) for each in ids]
        return all(self.depot.takes(SimpleNamespace(request=each), accepted, self.now_ns) for each in requests)

    def ring(self):
        """Run the latest timer, and give its delay."""
        delay_s, callback = self.loop.call_later.call_args.args
        callback()
        return delay_s


@pytest.fixture
def yard(monkeypatch):
    return Yard(monkeypatch)


def test_a_full_convoy_leaves_at_once_and_the_rest_with_the_turn(yard):
    yard.offer("abcdef")
    assert yard.left == ["abcd"]
    assert (yard.ring(), yard.left) == (0, ["abcd", "ef"])


def test_only_like_requests_travel_together(yard):
    yard.offer("a"), yard.offer("b", OTHER_SHAPE), yard.offer("c", parameters={"k": 1})
    yard.offer("d", parameters={"k": True}), yard.offer("e"), yard.offer("f", parameters={"k": 1})
    yard.ring()
    assert yard.left == ["ae", "b", "cf", "d"]


def test_large_and_background_requests_go_by_themselves(yard):
    assert not yard.offer("a", THREE_ROWS)
    assert not yard.offer("b", background=True)


@pytest.mark.parametrize(("busy_share", "delay_s"), [(0.2, 0), (0.9, grouping.MAX_WAIT_S)])
def test_only_a_busy_worker_waits_for_the_convoy_ahead(yard, busy_share, delay_s):
    yard.worked_ns = busy_share * yard.now_ns
    yard.offer("ab")
    assert yard.ring() == 0
    yard.offer("cd")
    assert yard.loop.call_later.call_args.args[0] == delay_s
    yard.ends[0]()
    assert yard.left == ["ab", "cd"]

import asyncio
from types import SimpleNamespace

import pytest

from inferbus.bus.local import LocalDelivery
from inferbus.config.text import parse_config
from inferbus.protocol.messages import Reply, Request
from inferbus.registry.rollouts import Rollout, Trial
from inferbus_workers.fleet import canary
from inferbus_workers.fleet.lazy_version import LazyVersion
from inferbus_workers.parameters.placement import read_placement
from inferbus_workers.telemetry.statistics import Statistics


def lazy(number, submit):
    """Without `submit`, it never finishes loading."""
    config, statistics = parse_config('name: "m"', "c"), Statistics(lambda: None, False)
    version = LazyVersion(number, config, {}, statistics, read_placement(config), asyncio.Event().wait, lambda: None)
    version.awake = submit and SimpleNamespace(submit=submit)
    return version


@pytest.mark.parametrize("loaded", [True, False])
async def test_a_silent_candidate_is_answered_for_and_blamed_unless_it_is_still_loading(monkeypatch, loaded):
    clock, verdicts, replies = SimpleNamespace(now=0), [], []
    monkeypatch.setattr(canary, "time", SimpleNamespace(monotonic=lambda: clock.now))
    stable = lazy(1, lambda delivery: delivery.respond(Reply([], 1)))
    candidate = lazy(2, (lambda delivery: None) if loaded else None)
    rollout = Rollout(phase="trying", stable=1, candidate=2, trial=Trial(percent=50, min_requests=2))
    trial = canary.Canary(rollout, stable, candidate, verdicts.append, lambda: stable)
    for _ in range(10):
        trial.submit(LocalDelivery(Request("m", []), replies.append))
    assert len(replies) < 8
    clock.now = 6
    trial._judge()
    assert [reply.version for reply in replies] == [1] * 10
    assert bool(verdicts) == loaded
    trial.end(lost=True)
    candidate.awake = None
    await candidate.stop()

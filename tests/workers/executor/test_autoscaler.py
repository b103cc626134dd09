import math
import random

import pytest

from inferbus_workers.executor.autoscaler import ScalingPolicy


def counts(demands, least=1, most=4):
    """Each demand is how many instances a tenth of a second could keep busy."""
    scaling, count, seen = ScalingPolicy(least, most, shrink_after_s=3), least, []
    for tick, demand in enumerate(demands):
        count += scaling.step(tick / 10, count, min(count, demand), max(0, demand - count))
        seen.append(count)
    return seen


def test_the_count_follows_the_queue_up_to_the_maximum_and_back_to_the_minimum():
    seen = counts([9] * 100 + [0] * 100, least=2)
    assert (seen[5], seen[15], seen[99], seen[105], seen[-1]) == (2, 3, 4, 4, 2)


def test_a_short_burst_adds_nothing():
    assert set(counts(([9] * 8 + [1]) * 20)) == {1}


def test_requests_that_wait_beside_an_idle_instance_add_nothing():
    scaling = ScalingPolicy(2, 4, 3)
    assert not any(scaling.step(tick / 10, 2, 1, 50) for tick in range(100))


@pytest.mark.parametrize("seed", range(10))
def test_under_a_steady_demand_the_count_settles_within_its_bounds(seed):
    chance = random.Random(seed)
    demand = chance.randint(0, 12)
    seen = counts([chance.randint(0, 20)] * 200 + [demand] * 600, least=1, most=8)
    (settled,) = set(seen[-100:])
    assert min(max(1, demand), 8) <= settled <= max(1, min(8, math.ceil(demand / 0.6)))

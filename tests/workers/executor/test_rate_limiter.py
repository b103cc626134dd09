import asyncio
from collections import Counter, deque
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol.protos import model_config_pb2
from inferbus.system.errors import LoadError
from inferbus_workers.executor.rate_limiter import RateLimiter


def group(priority=0, **counts):
    resources = [{"name": name, "count": count} for name, count in counts.items()]
    return model_config_pb2.ModelInstanceGroup(rate_limiter={"resources": resources, "priority": priority})


async def runs_of(groups, limits, batches):
    """How often each of these instances runs, if all always have work. The oldest batch always ends first."""
    limiter, running, runs = RateLimiter(limits), deque(), [0] * len(groups)
    needs = [limiter.need_of(each) for each in groups]

    def ask(index):
        if index not in running and limiter.acquire(needs[index], partial(ask, index)):
            running.append(index)
            runs[index] += 1
            used = sum((needs[each].resources for each in running), Counter())
            assert all(used[name] <= limit for name, limit in limits.items())

    for index in range(len(groups)):
        ask(index)
    for _ in range(batches):
        limiter.release(needs[index := running.popleft()])
        ask(index)
        await asyncio.sleep(0)
    return runs


def test_an_instance_that_names_no_resource_is_not_limited():
    assert RateLimiter({}).need_of(group()) is None


def test_an_instance_that_could_never_run_does_not_load():
    with pytest.raises(LoadError, match="needs 3 of 'r'"):
        RateLimiter({"r": 2}).need_of(group(r=3))


def test_a_resource_without_a_limit_has_what_its_most_demanding_instance_needs():
    limiter = RateLimiter({})
    needs = [limiter.need_of(group(r=count)) for count in (1, 1, 1, 2)]
    assert [limiter.acquire(need, print) for need in needs] == [True, True, False, False]


async def test_priority_2_runs_half_as_often_as_priority_1():
    assert await runs_of([group(1, r=1), group(2, r=1)], {"r": 1}, 29) == [20, 10]


async def test_small_needs_that_overlap_do_not_starve_a_large_one():
    assert min(await runs_of([group(r=1), group(r=1), group(r=2)], {"r": 2}, 30)) >= 9


@given(st.lists(st.tuples(st.integers(1, 3), st.dictionaries(st.sampled_from("rs"), st.integers(1, 3), min_size=1))))
def test_no_limit_is_passed_and_every_instance_keeps_running(asked):
    groups = [group(r=1), *(group(priority, **counts) for priority, counts in asked[:4])]
    assert min(asyncio.run(runs_of(groups, {"r": 3, "s": 3}, 100))) >= 3


@pytest.mark.parametrize(("is_global", "expected"), [(False, [True, False, True, True]), (True, [True] + [False] * 3)])
def test_each_gpu_has_its_own_amount_of_a_resource_that_is_not_global(is_global, expected):
    limiter, asking = RateLimiter({"r:1": 2}), group(r=1)
    setattr(asking.rate_limiter.resources[0], "global", is_global)
    needs = [limiter.need_of(asking, gpu) for gpu in (0, 0, 1, 1)]
    assert [limiter.acquire(need, list) for need in needs] == expected

import random

import pytest

from inferbus_workers.devices.batch_times import BatchTimes


def taught(sizes, fixed_s=0.005, row_s=0.008):
    times = BatchTimes()
    for rows in sizes:
        times.observe(rows, fixed_s + row_s * rows)
    return times


def test_an_unknown_model_starts_with_one_row():
    assert BatchTimes().seconds_for(4) is None
    assert BatchTimes().rows_within(10, 32) == 1


def test_two_sizes_give_the_fixed_cost_and_the_cost_of_a_row():
    times = taught([32, 1])
    assert times.seconds_for(10) == pytest.approx(0.085)
    assert [times.rows_within(budget_s, 32) for budget_s in (0.001, 0.029, 0.036, 0.037, 10)] == [1, 3, 3, 4, 32]


def test_the_fixed_cost_is_remembered_through_a_long_run_of_one_size():
    times = taught([32, 1])
    for _ in range(5000):
        times.observe(3, 0.029)
        times.rows_within(0.03, 32)
    assert times.seconds_for(32) == pytest.approx(0.261, rel=0.01)


def test_a_model_that_has_slowed_down_is_relearnt():
    times = taught([1, 8, 32] * 20)
    for rows in [1, 8, 32] * 40:
        times.observe(rows, 0.016 * rows)
    assert times.seconds_for(8) == pytest.approx(0.128, rel=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_following_its_own_advice_ends_near_the_largest_batch_that_fits(seed):
    chance, times = random.Random(seed), BatchTimes()
    fixed_s, row_s, best = chance.uniform(0, 0.02), chance.uniform(0.0005, 0.01), chance.randint(2, 60)
    budget_s, sizes = fixed_s + row_s * (best + 0.5), []
    for _ in range(200):
        sizes.append(rows := times.rows_within(budget_s, 64))
        times.observe(rows, (fixed_s + row_s * rows) * chance.uniform(0.99, 1.01))
    assert all(abs(rows - best) <= max(1, best // 8) for rows in sizes[-50:])

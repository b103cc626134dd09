import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol.protos import model_config_pb2
from inferbus.system.errors import LoadError
from inferbus_workers.devices.batch_times import BatchTimes
from inferbus_workers.scheduling.background import (
    BATCH_MS,
    MIN_SHARE,
    BackgroundPolicy,
    BackgroundShare,
    read_background_policy,
)


def share_of(fixed_s, row_s, min_share=0.05):
    times = BatchTimes()
    for rows in (1, 8, 64):
        times.observe(rows, fixed_s + rows * row_s)
    return BackgroundShare(BackgroundPolicy(0.05, min_share), times)


def test_a_background_batch_fits_its_time():
    assert share_of(0.01, 0.002).rows(64) == 20


def test_a_model_that_is_slow_even_for_one_row_still_gets_the_rows_that_come_almost_free():
    assert share_of(0.2, 0.0001).rows(64) == 64
    assert share_of(0, 0.2).rows(64) == 1


@given(st.sampled_from([0, 0.01, 0.05, 0.5]), st.floats(0.005, 0.2), st.sampled_from([0.0001, 0.002, 0.1]))
def test_under_endless_live_work_the_background_gets_its_minimum_share_and_no_more(min_share, live_s, row_s):
    share, spent = share_of(0, row_s, min_share), {"live": 0, "background": 0}
    while spent["live"] < 2 or (min_share and spent["background"] < 1):
        if share.is_owed(rows := share.rows(64)):
            share.started(rows)
            spent["background"] += rows * row_s
        else:
            share.passed_over(live_s)
            spent["live"] += live_s
    assert spent["background"] / sum(spent.values()) == pytest.approx(min_share, rel=0.15)


def test_a_background_batch_that_ran_in_a_lull_pays_off_the_debt():
    share = share_of(0, 0.002)
    for _ in range(100):
        share.passed_over(0.5)
        assert not share.is_owed(25)
        share.started(25)


@pytest.mark.parametrize(("key", "text"), [(BATCH_MS, "-1"), (BATCH_MS, "nan"), (MIN_SHARE, "1"), (MIN_SHARE, "5%")])
def test_a_bad_setting_is_named(key, text):
    with pytest.raises(LoadError, match=key):
        read_background_policy(model_config_pb2.ModelConfig(parameters={key: {"string_value": text}}))

import math
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol import counters
from inferbus.registry.records import State, VersionRecord
from inferbus_gateway.metrics.latencies import WINDOW_S, Summaries, first_response_family
from inferbus_gateway.metrics.series import Series
from inferbus_workers.telemetry.statistics import Statistics


def series(counts):
    return [Series("m", 1, VersionRecord(state=State.READY), Counter(counts))]


def summary(summaries, times_us):
    """The quantile, and the count."""
    family, *_ = summaries.families(series(counters.in_bucket("request", us * 1000) for us in times_us))
    return family.samples[0].value, family.samples[-1].value


@given(st.lists(st.integers(1, 10**9), min_size=1), st.floats(0, 1))
def test_a_quantile_is_at_most_five_percent_above_the_truth(times_us, quantile):
    exact = sorted(times_us)[max(0, math.ceil(quantile * len(times_us)) - 1)]
    found, count = summary(Summaries([quantile], lambda: 0), times_us)
    assert exact <= found <= exact * 1.05 + 0.5 and count == len(times_us)


def test_quantiles_forget_what_is_older_than_the_window_and_counts_do_not():
    summaries = Summaries([1], iter([0, WINDOW_S - 1, WINDOW_S, 2 * WINDOW_S]).__next__)
    (slowest, _), within, after, (idle, count) = (summary(summaries, times) for times in [[900], *[[900, 1]] * 3])
    assert (within, after) == ((slowest, 2), (1, 2))
    assert math.isnan(idle) and count == 2


def test_the_histogram_counts_only_first_responses_under_tritons_bounds():
    statistics = Statistics(lambda: None, summarises=False)
    for index, ms in [(0, 100), (1, 150), (0, 101), (0, 9000)]:
        statistics.responded(index, ms * 10**6)
    *buckets, count, total = first_response_family(series(statistics.take())).samples
    assert {each.labels["le"]: each.value for each in buckets} == {"100": 1, "500": 2, "2000": 2, "5000": 2, "+Inf": 3}
    assert (count.value, total.value) == (3, 9201)

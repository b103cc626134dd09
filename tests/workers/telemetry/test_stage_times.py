import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol import counters
from inferbus.protocol.messages import Compute
from inferbus_workers.telemetry.stage_times import ALL_BINNED, StageTimes
from inferbus_workers.telemetry.statistics import Statistics

SPAN = st.integers(0, 10**11)
BATCH = st.tuples(st.lists(SPAN, min_size=1, max_size=4), SPAN, st.builds(Compute, SPAN, SPAN, SPAN))


@given(st.lists(BATCH, max_size=ALL_BINNED))
def test_under_light_traffic_each_time_is_counted_in_its_own_bin(batches):
    times, expected, started_ns = StageTimes(), Counter(), 10**15
    for waits, run_ns, compute in batches:
        times.note([started_ns - wait for wait in waits], started_ns, started_ns + run_ns, compute)
        for wait in waits:
            spans = (wait + run_ns, wait, compute.input_ns, compute.infer_ns, compute.output_ns)
            for stage, ns in zip(counters.SUMMARIES, spans, strict=True):
                expected[counters.in_bin(stage, (ns // counters.TICK_NS).bit_length())] += 1
    assert times.take() == expected
    assert not times.take()


def test_under_heavy_traffic_totals_are_exact_and_the_tail_is_close():
    times, dice, requests = StageTimes(), random.Random(0), 0
    for _ in range(20_001):
        sent = [-(10**9) if dice.random() < 0.1 else -(10**6) for _ in range(dice.randint(1, 8))]
        times.note(sent, 0, 0, Compute())
        requests += len(sent)
    counts = times.take()
    assert {sum(n for _, n in counters.bins(counts, stage)) for stage in counters.SUMMARIES} == {requests}
    assert 0.085 < counters.bins(counts, "queue")[-1][1] / requests < 0.115


def test_the_weights_of_an_ensembles_timed_runs_add_up_to_all_its_runs():
    statistics = Statistics(lambda: None, False)
    weights = [statistics.step_weight() for _ in range(1300)]
    assert sum(weights) == 1300 and weights.count(0) > 1000

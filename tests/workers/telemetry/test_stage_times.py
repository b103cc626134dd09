import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol import counters
from inferbus.protocol.messages import Compute
from inferbus_workers.telemetry.stage_times import ALL_BINNED, Answered, bin_stage_times
from inferbus_workers.telemetry.statistics import MAX_NOTED, Statistics

SPAN = st.integers(0, 10**11)
BATCH = st.tuples(st.lists(SPAN, min_size=1, max_size=4), SPAN, st.builds(Compute, SPAN, SPAN, SPAN))


def binned(batches):
    return bin_stage_times(batches, [len(batch.sent) for batch in batches])


@given(st.lists(BATCH, max_size=ALL_BINNED))
def test_under_light_traffic_each_time_is_counted_in_its_own_bin(batches):
    noted, expected, started_ns = [], Counter(), 10**15
    for waits, run_ns, compute in batches:
        noted.append(Answered([started_ns - wait for wait in waits], 1, started_ns, started_ns + run_ns, compute))
        for wait in waits:
            spans = (wait + run_ns, wait, compute.input_ns, compute.infer_ns, compute.output_ns)
            for stage, ns in zip(counters.SUMMARIES, spans, strict=True):
                expected[counters.in_bin(stage, (ns // counters.TICK_NS).bit_length())] += 1
    assert binned(noted) == expected


def test_under_heavy_traffic_totals_are_exact_and_the_tail_is_close():
    noted, dice, requests = [], random.Random(0), 0
    for _ in range(20_001):
        sent = [-(10**9) if dice.random() < 0.1 else -(10**6) for _ in range(dice.randint(1, 8))]
        noted.append(Answered(sent, 1, 0, 0, Compute()))
        requests += len(sent)
    counts = binned(noted)
    assert {sum(n for _, n in counters.bins(counts, stage)) for stage in counters.SUMMARIES} == {requests}
    assert 0.085 < counters.bins(counts, "queue")[-1][1] / requests < 0.115


def test_the_weights_of_an_ensembles_timed_runs_add_up_to_all_its_runs():
    statistics = Statistics(lambda: None, False)
    weights = [statistics.step_weight() for _ in range(1300)]
    assert sum(weights) == 1300 and weights.count(0) > 1000


def test_more_batches_than_are_kept_between_two_takes_are_all_counted():
    statistics, count = Statistics(lambda: None, False), 2 * MAX_NOTED + 3
    for _ in range(count):
        statistics.succeeded([10, 20], 3, 50, Compute(1, 2, 3))
        statistics.executed(3, Compute(1, 2, 3))
    counts, infer = statistics.take(), counters.PHASES[1]
    names = counters.SUCCESS, counters.ROWS, counters.QUEUE_NS, counters.phase_ns(infer), counters.of_batches(3, infer)
    assert [counts[name] / count for name in names] == [2, 3, 70, 4, 2]
    assert not any(statistics.take().values())

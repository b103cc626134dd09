from collections import Counter as Tally

import pytest

from inferbus.protocol import counters
from inferbus.registry.records import Counter
from inferbus_gateway.activity.findings import Subject, findings
from inferbus_gateway.activity.measures import Activity, Reading, Recent, StepTime, Window, measure
from inferbus_workers.scheduling.batch_executor import PendingRequest
from inferbus_workers.scheduling.batcher import Batcher, BatchPolicy

PLAIN = {"max_batch_size": 8, "parameters": {}}


def batching(delay_ms=0, preferred=()):
    return PLAIN | {
        "dynamic_batching": {"max_queue_delay_microseconds": delay_ms * 1000, "preferred_batch_size": preferred}
    }


def model(config, name="m", version=1, is_default=True, queue_ms=0.1, **seen):
    """By default 100 requests ran alone, for 10 ms each."""
    usual = {"answered": 100, "batches": 100, "mean_rows": 1, "compute_ms": 10, "mean_ms": 10 + queue_ms}
    return Subject(Activity(name, version, queue_ms=queue_ms, **usual | seen), config, is_default)


def ensemble(*steps, mean_ms=100):
    return model(PLAIN, "pipeline", mean_ms=mean_ms, steps=[StepTime(*step) for step in steps])


@pytest.mark.parametrize(
    ("subject", "kind", "level", "advice"),
    [
        (model(PLAIN), "no_dynamic_batching", "note", "Add `dynamic_batching"),
        (model(PLAIN, queue_ms=90), "no_dynamic_batching", "warning", "Add `dynamic_batching"),
        (model(batching(), unlike_shapes=90), "shapes_differ", "warning", "Pad the inputs"),
        (
            model(batching() | {"parameters": {"inferbus.pad": {}}}, unlike_shapes=90),
            "shapes_differ",
            "warning",
            "waste",
        ),
        (model(batching(), unlike_shapes=3), "few_callers", "note", "as the load grows"),
        (model(batching(delay_ms=50), queue_ms=50), "few_callers", "warning", "Lower `max_queue_delay"),
        (model(batching(preferred=[1, 8]), queue_ms=40), "prefers_one", "warning", "Take 1 out"),
        (model(batching(), batches=13, mean_rows=7.7, queue_ms=90), "long_queue", "warning", "Raise `max_batch_size"),
        (model(batching(80), batches=30, mean_rows=3.3, queue_ms=60), "long_queue", "warning", "Lower `max_queue"),
        (model(batching(), batches=50, mean_rows=2, unlike_shapes=50, queue_ms=90), "long_queue", "warning", "shapes"),
        (model(PLAIN | {"max_batch_size": 0}, queue_ms=90), "long_queue", "warning", "Add instances"),
        (model(PLAIN, answered=0, failed=30), "failures", "warning", "told why"),
        (model(PLAIN, answered=5, failed=30, rejected=29), "rejections", "warning", "Add instances"),
        (model(PLAIN, answered=0, restarts=1), "crashes", "warning", "log"),
    ],
)
def test_a_finding_names_the_true_cause_and_its_cure(subject, kind, level, advice):
    [found] = findings([subject])
    assert (found.kind, found.level) == (kind, level) and advice in found.advice


@pytest.mark.parametrize(
    "subject",
    [
        pytest.param(model(PLAIN, answered=5, batches=5, failed=5, queue_ms=90), id="too little to go by"),
        pytest.param(model(PLAIN, mean_rows=8), id="callers fill the batches themselves"),
        pytest.param(model(PLAIN | {"max_batch_size": 1}), id="it cannot batch"),
        pytest.param(model(batching(), batches=25, mean_rows=4, queue_ms=12), id="it waits for one batch"),
        pytest.param(model(batching(), batches=10, mean_rows=4, cache_hits=60, failed=1), id="a rare failure"),
        pytest.param(model(PLAIN | {"sequence_batching": {}}), id="sequences"),
        pytest.param(ensemble(("a", None, 100, 5, 40), ("b", None, 100, 5, 50)), id="steps that mostly run"),
        pytest.param(ensemble(("a", None, 100, 0.9, 0.1), mean_ms=1), id="the way through NATS"),
        pytest.param(ensemble(("a", None, 100, 1, 90), ("rare", None, 2, 300, 9)), id="a step that seldom runs"),
    ],
)
def test_nothing_is_said_of_a_healthy_model(subject):
    assert findings([subject]) == []


def test_an_ensemble_is_told_which_steps_queue_holds_it_up_and_why():
    pipeline = ensemble(("tokenizer", None, 100, 0.5, 0.5), ("encoder", None, 100, 96, 3))
    old = model(PLAIN, "encoder", is_default=False)
    found = findings([old, model(batching(), "encoder", 2, unlike_shapes=99), pipeline])
    assert [each.kind for each in found] == ["shapes_differ", "step_queue", "no_dynamic_batching"]
    assert found[1].headline == "96% of its latency is the queue of step 'encoder'"
    assert "batches never form: shapes differ" in found[1].advice
    assert "batches" not in findings([pipeline])[0].advice  # for a key that may not see the step's model


def test_counts_become_means_and_percentiles():
    counts = {counters.SUCCESS: 100, counters.SUCCESS_NS: 10**9, counters.failures("CANCELED"): 9}
    counts |= {counters.in_bin("request", 6): 98, counters.in_bin("request", 16): 2}
    counts |= {counters.of_batches(1, "count"): 20, counters.of_batches(8, "count"): 10}
    counts |= {counters.of_step(1, name): n for name, n in [("count", 50), ("ns", 4 * 10**8), ("compute_ns", 10**8)]}
    steps = [{"model_name": "a", "model_version": -1}, {"model_name": "a", "model_version": 3}]
    seen = measure("m", 1, {"ensemble_scheduling": {"step": steps}}, Recent(10, Tally(counts)))
    assert (seen.mean_ms, seen.failed, seen.batches, seen.mean_rows) == (10, 0, 30, 100 / 30)
    assert 0.5 < seen.p50_ms < 1 and 512 < seen.p99_ms < 1024
    assert seen.steps == [StepTime("a", None, 0, 0, 0), StepTime("a", 3, 50, 6, 2)]


def reading(at_s, answered, config=PLAIN):
    return Reading(at_s, {Counter("m", 1, counters.SUCCESS): answered}, {("m", 1): config} if config else {})


@pytest.mark.parametrize(
    ("earlier", "now", "secs", "answered"),
    [
        pytest.param([reading(at, at) for at in range(0, 301, 10)], reading(305, 305), 65, 65, id="a minute"),
        pytest.param([reading(0, 0, None)], reading(5, 7), 5, 7, id="loaded since"),
        pytest.param([reading(0, 0), reading(9, 50, batching())], reading(12, 54, batching()), 3, 4, id="reconfigured"),
        pytest.param([reading(0, 900)], reading(5, 3), 5, 0, id="the registry was wiped"),
        pytest.param([], reading(5, 900), 0, 0, id="no past"),
    ],
)
def test_the_window_holds_what_a_version_did_lately_under_its_present_config(earlier, now, secs, answered):
    window = Window()
    for each in earlier:
        window.keep(each)
    recent = window.until(now)["m", 1]
    assert (recent.secs, recent.counts[counters.SUCCESS]) == (secs, answered)


@pytest.mark.parametrize(("shapes", "left_unlike"), [("aab", True), ("aaa", False), ("a", False)])
def test_the_batcher_says_when_shapes_kept_a_request_out(shapes, left_unlike):
    batcher = Batcher(BatchPolicy(max_rows=2))
    for arrived_ns, shape in enumerate(shapes):
        batcher.add(PendingRequest(None, None, 1, shape, arrived_ns, arrived_ns))
    assert batcher.pop(batcher.peek(10)) is left_unlike

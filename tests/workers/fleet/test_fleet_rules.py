import random
from collections import Counter
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.config.text import parse_config
from inferbus.protocol.messages import Request
from inferbus.registry.rollouts import Rollout, Trial, read_rollout
from inferbus.system.errors import LoadError
from inferbus.system.sizes import read_size
from inferbus_workers.fleet.canary import Split
from inferbus_workers.fleet.canary_analysis import CanaryAnalysis
from inferbus_workers.fleet.placement import holds_replica
from inferbus_workers.loading.steps import EnsembleSteps
from inferbus_workers.parameters.placement import read_placement
from inferbus_workers.repository.versions import WithheldError, choose_default, pick_for
from kit.repository import parameter

WORKERS = st.lists(st.text("abcdef", min_size=1, max_size=6), min_size=1, max_size=8, unique=True)


def holders(workers, model, replicas, loaded=()):
    return {each for each in workers if holds_replica(each, model, replicas, workers, loaded)}


@given(WORKERS, st.integers(1, 9))
def test_workers_agree_on_the_replicas_and_a_newcomer_moves_at_most_one(workers, replicas):
    before = holders(workers, "m", replicas)
    assert len(before) == min(replicas, len(workers))
    assert holders([*workers, "new"], "m", replicas, loaded=before) >= before
    after = holders([*workers, "new"], "m", replicas)
    assert after - before <= {"new"}
    assert holders([*workers, "new"], "m", replicas, loaded=before | after) == after


def test_replicas_spread_evenly():
    counts = Counter(each for n in range(400) for each in holders(list("abcd"), f"m{n}", 1))
    assert all(70 < count < 130 for count in counts.values())


@given(st.floats(0, 100), st.integers(1, 7))
def test_a_split_is_even_also_within_a_repeating_pattern(percent, period):
    split = Split(Rollout(phase="trying", stable=1, candidate=2, trial=Trial(percent=percent)))
    taken = [split.takes(Request("m", [])) for _ in range(300 * period)][::period]
    assert abs(sum(taken) / 3 - percent) < 2


@pytest.mark.parametrize(
    ("rollout", "picked"),
    [
        (None, [4]),
        (Rollout(phase="trying", stable=2, candidate=3), [2, 3]),
        (Rollout(phase="trying", stable=2, candidate=9), [2]),
        (Rollout(phase="trying", stable=2, candidate=3).ended("rolled back", 4), [2]),
        (Rollout(phase="trying", stable=2, candidate=3).ended("promoted", 4), [3]),
        (Rollout(phase="trying", stable=2, candidate=3).ended("promoted", 4).ended("rolled back", 4), [2]),
        (Rollout(phase="trying", stable=2, candidate=3).ended("rolled back", 3), [4]),
        (Rollout(phase="held", stable=1), [1]),
    ],
)
def test_a_rollout_chooses_the_versions(rollout, picked):
    assert pick_for(rollout, parse_config("", "c"), [1, 2, 3, 4]) == picked


ROLLED_BACK = Rollout(phase="trying", stable=1, candidate=2).ended("rolled back", 2)


@pytest.mark.parametrize(
    ("rollout", "picked"),
    [
        (ROLLED_BACK, [1, 3]),  # which has lapsed
        (Rollout(phase="held", stable=3, rejected_before=ROLLED_BACK.rejected), [1, 3]),
        (Rollout(phase="held", stable=2, rejected_before=(2,)), [1, 2]),
        (Rollout(phase="trying", stable=1, candidate=2, rejected_before=(2,)).ended("promoted", 2), [1, 2, 3]),
    ],
)
def test_no_version_policy_brings_back_what_was_rolled_back_but_a_command_can(rollout, picked):
    assert pick_for(rollout, parse_config("version_policy { all {} }", "c"), [1, 2, 3]) == picked


@pytest.mark.parametrize(
    ("rollout", "policy", "on_disk"),
    [
        (ROLLED_BACK, "", [2]),
        (ROLLED_BACK, "version_policy { specific { versions: 2 } }", [1, 2, 3]),
        (Rollout(phase="trying", stable=1, candidate=2), "", [2]),
        (Rollout(phase="trying", stable=1, candidate=2).ended("promoted", 2), "", [1]),
        (Rollout(phase="held", stable=1), "", [2, 3]),
    ],
)
def test_no_version_stands_in_for_the_one_that_a_rollout_chose(rollout, policy, on_disk):
    with pytest.raises(WithheldError, match="inferbus rollout clear"):
        pick_for(rollout, parse_config(policy, "c"), on_disk)


def test_the_default_changes_only_to_a_version_that_every_worker_has():
    assert choose_default(2, 1, [[1, 2], [1]]) == 1
    assert (
        choose_default(2, 1, [[1, 2], [2]]) == choose_default(2, 1, [[1], [3]]) == choose_default(2, None, [[1]]) == 2
    )


def analysis_after(requests, errors=(0, 0), latencies=(0.01, 0.01), **trial):
    analysis, chance = CanaryAnalysis(Trial(**trial)), random.Random(0)
    for _ in range(requests):
        for arm, error, latency in zip((analysis.stable, analysis.candidate), errors, latencies, strict=True):
            arm.note(chance.random() < error, latency * chance.uniform(0.8, 1.2))
    return analysis.verdict()


def test_a_guard_judges_by_the_difference_and_only_after_enough_requests():
    assert (
        analysis_after(19, errors=(0, 1))
        == analysis_after(500, errors=(0.3, 0.3))
        == analysis_after(500, errors=(0, 0.01))
        == ""
    )
    assert "failed 20 of 20" in analysis_after(20, errors=(0, 1))
    assert analysis_after(20, errors=(0, 1), max_error_percent=100) == analysis_after(50, latencies=(0.001, 0.01)) == ""
    assert "median" in analysis_after(50, latencies=(0.02, 0.1)) and not analysis_after(
        50, latencies=(0.02, 0.1), max_slowdown=0
    )
    assert "95th" in analysis_after(50, latencies=(0.1, 0.1), max_latency_ms=100)


def test_a_rollout_in_another_format_is_passed_over():
    text = Rollout(phase="held", stable=1).model_dump_json()
    assert read_rollout(text).stable == 1 and read_rollout(text.replace('"format":1', '"format":2')) is None


@pytest.mark.parametrize(("text", "size"), [("512", 512), ("2G", 2 * 10**9), (" 1.5 GiB", 3 * 2**29), ("8mi", 2**23)])
def test_sizes(text, size):
    assert read_size(text) == size


@given(st.sampled_from(["labels", "replicas", "memory", "load", "idle_unload_secs"]), st.text("-=,. 019aeinfGB"))
def test_any_term_is_read_or_refused_by_name(key, text):
    try:
        placement = read_placement(parse_config(parameter(f"inferbus.{key}", text), "c"))
    except LoadError as error:
        assert f"inferbus.{key}" in str(error)
    else:
        assert (placement.replicas or 1) >= 1 and (placement.idle_unload_s or 0) >= 0 and all(placement.labels.values())


def test_an_unplaced_ensemble_that_has_left_the_repository_is_forgotten():
    steps = EnsembleSteps({"kept": (kept := Mock(ensembles=[Mock()]))}, Mock(), True, Mock())
    steps.names |= {"gone": {"elsewhere"}, "kept": {"elsewhere"}}
    steps.rewire()
    assert list(steps.names) == ["kept"] and kept.ensembles[0].rewire.called

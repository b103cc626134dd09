"""Seeded streams, through the same steps as in a worker."""

import random
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest

from inferbus.protocol import counters
from inferbus.protocol.arrays import from_array
from inferbus.protocol.protos import model_config_pb2
from inferbus.registry.drift import ALARM_FROM
from inferbus.system.errors import LoadError
from inferbus_workers.loading.unsupported import refuse_unsupported
from inferbus_workers.telemetry.drift import disagreement
from inferbus_workers.telemetry.drift.excerpts import MAX_TEXT_BYTES, MAX_VALUES, excerpts
from inferbus_workers.telemetry.drift.features import features_of
from inferbus_workers.telemetry.drift.history import History

WORDS = [f"{a}{b}{c}" for a in "bcdfg" for b in "aeiou" for c in "lmnpr"]


def table(rng, shifted):
    return rng.normal([1000, 0, -5], [1, 1e-3, 50]) + np.array([shifted, 0, 0])


def embedding(rng, shifted):
    vector = rng.normal(size=384) + shifted * np.resize([0.4, -0.4], 384)
    return (vector / np.linalg.norm(vector)).astype(np.float32)


def image(rng, shifted):
    return rng.integers(0, 200 if shifted else 256, (3, 48, 48), np.uint8)


def gaps(rng, shifted):
    return np.array([np.nan if rng.random() < (0.5 if shifted else 0.02) else rng.normal()], np.float16)


def sentence(rng, shifted):
    """Only the vocabulary changes."""
    return np.array([" ".join(rng.choice(WORDS[:10] if shifted else WORDS, 8))], object)


def label(rng, shifted):
    return np.array([rng.choice(["de", "en", "fr"], p=[0.6, 0.3, 0.1] if shifted else [0.1, 0.8, 0.1])], object)


def sample_of(row, chance):
    (excerpt,) = excerpts("input", [from_array("X", row[None])], True, chance.random())
    return {("input", "X", name): value for name, value in features_of(excerpt, True, chance).items()}


def scores(stream, window, phases, seed=0):
    """The score after each phase of (samples, shifted), which follow the baseline."""
    rng, chance, history, found = np.random.default_rng(seed), random.Random(seed), History(1, 0), []
    for count, shifted in [(window, False), *phases]:
        history.add([sample_of(stream(rng, shifted), chance) for _ in range(count)], window)
        history = History.unpack(history.pack())
        found += [tensor.score for tensor in history.findings(window).tensors]
    return found


@pytest.mark.parametrize("stream", [table, embedding, image, gaps, sentence, label])
def test_a_shifted_stream_raises_the_score_until_it_has_left_the_window(stream):
    before, during, after = scores(stream, 500, [(500, False), (500, True), (500, False)])
    assert before == after == 0 and during > ALARM_FROM


@pytest.mark.parametrize("stream", [table, embedding, sentence, label])
def test_few_samples_raise_no_alarm_by_chance(stream):
    assert {s for seed in range(20) for s in scores(stream, 20, [(1, False), (4, False), (15, False)], seed)} == {0}


def test_few_samples_still_show_a_plain_shift():
    assert scores(lambda rng, shifted: table(rng, 10 * shifted), 20, [(20, True)])[0] > ALARM_FROM
    assert scores(lambda rng, shifted: np.array(["7" if shifted else "a"], object), 20, [(20, True)])[0] > ALARM_FROM


def test_a_median_is_told_only_once_it_is_that_of_many_requests():
    history, feature = History(1, 0), ("input", "salary", "element 0")
    history.add([{feature: 1}] * 20 + [{feature: 81_500}], 20)
    assert [(each.baseline, each.recent) for each in history.findings(20).tensors] == [(None, None)]
    history.add([{feature: 2}] * 19, 20)
    assert [(each.baseline, each.recent) for each in history.findings(20).tensors] == [(1, 2)]


def test_what_is_copied_and_stored_is_bounded_and_holds_no_text():
    large = [
        from_array("N", np.zeros((2, 10**6), np.float32)),
        from_array("S", np.array([["secret " * 10**5]], object)),
    ]
    numbers, text = excerpts("input", large, True, 0.9)
    assert len(numbers.data) <= MAX_VALUES and len(text.data) == MAX_TEXT_BYTES
    history, sample = History(1, 0), sample_of(np.array(["secret"], object), random.Random(0))
    history.add([sample] * 200, 100)
    size = len(history.pack())
    history.add([sample] * 1000, 100)
    assert len(history.pack()) == size and b"secret" not in history.pack()


@pytest.mark.parametrize("row", [np.zeros(0), np.array([], object), np.array([""], object), np.full(40, -np.inf)])
def test_empty_and_infinite_rows_are_taken_in_stride(row):
    assert not any(scores(lambda *_: row, 20, [(20, False)]))


@pytest.mark.parametrize(
    "given", [{"": "yes"}, {"_percent": "5"}, {"": "true", "_percent": "nan"}, {"": "true", "_window": "19"}]
)
def test_a_bad_parameter_stops_the_load(given):
    parameters = {f"inferbus.drift{key}": {"string_value": value} for key, value in given.items()}
    with pytest.raises(LoadError, match=f"inferbus.drift{list(given)[-1]} "):
        refuse_unsupported(model_config_pb2.ModelConfig(parameters=parameters))


@pytest.mark.parametrize(
    ("live", "shadow", "differed", "top", "gap"),
    [
        ([[0.0, 2.0]], [[1e-5, 2.0]], 0, 0, 5e-6),
        ([[1.0, 2.0]], [[1.5, 2.0]], 1, 0, 0.25),
        ([[1.0, 2.0]], [[2.0, 1.0]], 1, 1, 0.5),
        ([[np.nan, 2.0]], [[np.nan, 2.0]], 0, 0, 0),
        ([[1.0]], [[np.nan]], 1, 0, 1),
        ([[1.0]], [[1.0, 1.0]], 1, 0, 1),
        ([1000000], [1000001], 1, 0, 1),
        (["cat"], ["cat"], 0, 0, 0),
        (["cat"], ["dog"], 1, 0, 1),
    ],
)
def test_answers_differ_by_more_than_rounding(live, shadow, differed, top, gap):
    answers = [disagreement.answer_of([from_array("Y", np.array(each))]) for each in (live, shadow)]
    assert disagreement.compare(*answers) == Counter(
        dict(zip(counters.SHADOW, (1, differed, top, gap * 1e6), strict=True))
    )


def test_only_so_many_answers_are_compared_in_a_second():
    comparer = disagreement.Comparer(Mock(), clock := Mock(return_value=1))
    assert sum(bool(comparer.begin()) for _ in range(500)) == disagreement.MAX_PER_S
    clock.return_value = 2
    assert comparer.begin()

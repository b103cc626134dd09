import argparse
import asyncio
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol.arrays import to_array
from inferbus.system.errors import Code, InferError, SetupError
from inferbus_cli.settings.load_flags import duration, inputs_for, levels, whole
from inferbus_loadtest.perf import tables
from inferbus_loadtest.perf.measure import measure
from inferbus_loadtest.perf.runs import Load, Run, warnings_of
from inferbus_loadtest.perf.target import Model, config_from_metadata
from inferbus_loadtest.perf.traffic import Inputs, Traffic, prepare_traffic
from inferbus_loadtest.perf.windows import Answers, Rule, is_steady

QUICK = Rule(warm_up_s=0, window_s=0.05, least_requests=1, most_s=0.3)
CONFIG = {"max_batch_size": 4, "input": [{"name": "X", "data_type": "TYPE_INT64", "dims": [-1]}]}


class Recorder:
    protocol = "none"

    def __init__(self, config=CONFIG):
        self._config, self.requests = config, []

    async def config(self, model):
        return self._config

    async def statistics(self, model):
        raise InferError(Code.UNIMPLEMENTED, "no statistics")

    def prepare(self, model, inputs):
        self.requests.append(to_array(inputs[0]).tolist())
        return lambda: asyncio.sleep(0)


async def measured(call, load, rule=QUICK):
    return (await measure(Recorder(), [Traffic(Model("m"), [call], 1, {Model("m"): CONFIG}, [])], load, rule))[0]


def windows_of(*shapes):
    """Each lasts a second, and is given as its number of answers and their latency."""
    answers = Answers()
    edges = [answers.edge(0)]
    for second, (count, latency_s) in enumerate(shapes):
        for index in range(1, count + 1):
            answers.ended.append(second + index / count)
            answers.began.append(second + index / count - latency_s)
        edges.append(answers.edge(second + 1))
    return answers, edges


def run_with(**fields):
    plain = Run("m", "http", 4, None, 1, 100, {"mean": 40}, 300, 3, True, 0, {}, None, [], 0.1)
    return Run(**vars(plain) | fields)


@pytest.mark.parametrize(
    ("shapes", "closed", "opened"),
    [
        ([(100, 0.1), (100, 0.1)], False, False),
        ([(20, 0.9), (100, 0.1), (105, 0.1), (95, 0.1)], True, True),
        ([(100, 0.1), (100, 0.1), (70, 0.1)], False, True),
        ([(100, 0.1), (100, 0.12), (100, 0.14)], False, False),
        ([(0, 0), (0, 0), (0, 0)], False, False),
        ([(100, 0.03 * second) for second in range(1, 14)], True, False),
    ],
)
def test_the_last_three_windows_must_agree(shapes, closed, opened):
    assert [is_steady(*windows_of(*shapes), Rule(), open_loop) for open_loop in (False, True)] == [closed, opened]


def test_throughput_does_not_depend_on_where_an_edge_falls_between_batches():
    answers, edges = Answers(), []
    for batch in range(1, 5):
        answers.ended.extend([batch] * 8)
        edges.append(answers.edge(batch + (0.9 if batch == 1 else 0.1)))
    assert answers.throughput(edges[0], edges[-1]) == 8


def test_a_server_that_falls_silent_loses_throughput():
    answers, edges = windows_of((100, 0.01), *[(0, 0)] * 9)
    assert answers.throughput(edges[0], edges[-1]) == pytest.approx(10, 0.01)


def test_a_request_counts_where_it_was_due_however_late_its_answer():
    answers = Answers()
    first = answers.edge(10)
    answers.began.extend([9, 10.5, 11.5, 10.75])
    answers.ended.extend([10.25, 11, 12, 40.75])
    assert answers.latencies(first, answers.edge(11)) == [0.5, 30]


async def test_an_open_loop_charges_a_stall_to_every_request_that_it_delays():
    calls = 0

    async def stalls_once():
        nonlocal calls
        if (calls := calls + 1) == 5:
            time.sleep(0.2)

    rule = Rule(warm_up_s=0, window_s=0, windows=1, least_requests=60)
    run = await measured(stalls_once, Load(rate=200, even=True), rule)
    assert run.latency_ms["max"] >= 190
    assert run.latency_ms["mean"] * run.requests > 3000  # forty waited 100 ms on average, and not one for 200 ms


async def test_an_open_loop_keeps_a_stall_from_before_the_windows_that_agree(monkeypatch):
    stall, calm = None, []

    async def call():
        nonlocal stall
        if stall == "due":
            stall = "begun"
            await asyncio.sleep(0.5)
            stall = "over"
        await asyncio.sleep(0.001)

    def steady_after_the_stall(*_):
        nonlocal stall
        stall = stall or "due"
        calm.append(stall == "over")
        return sum(calm) > 3

    monkeypatch.setattr("inferbus_loadtest.perf.measure.is_steady", steady_after_the_stall)
    run = await measured(call, Load(rate=200), Rule(warm_up_s=0, window_s=0.02, least_requests=1, most_s=60))
    assert run.stable and run.latency_ms["max"] >= 490


async def test_a_closed_loop_keeps_exactly_its_callers_busy():
    busy, seen = 0, set()

    async def call():
        nonlocal busy
        seen.add(busy := busy + 1)
        await asyncio.sleep(0.002)
        busy -= 1

    run = await measured(call, Load(5))
    assert (max(seen), busy, run.failed, run.stages) == (5, 0, 0, [])


async def test_requests_that_are_never_answered_are_failures():
    run = await measured(asyncio.Event().wait, Load(3), Rule(0, 0.01, most_s=0.05, timeout_s=0.01))
    assert (run.throughput, run.failed, run.stable, run.latency_ms) == (0, 3, False, {})
    assert "no answer within" in run.warnings[0]


@pytest.mark.parametrize(
    ("fields", "late_ms", "answered", "words"),
    [
        ({"generator_cpu": 0.95}, 0, 300, "the generator is the limit: it filled"),
        ({}, 15, 300, "the generator is the limit: it had to wait"),
        ({"rate": 100}, 0, 200, "fell behind"),
        ({"stable": False}, 0, 300, "did not settle"),
    ],
)
def test_doubtful_figures_come_with_a_warning(fields, late_ms, answered, words):
    assert [words in warning for warning in warnings_of(run_with(**fields), late_ms, 300, answered)] == [True]
    assert list(warnings_of(run_with(rate=100), 1, 300, 295)) == []


def test_a_spreadsheet_takes_no_name_for_a_formula():
    assert tables.flat(run_with(model="=1+1"))["model"] == "'=1+1"


async def test_a_batch_holds_the_next_samples_or_repeats_one_of_another_shape(tmp_path):
    (path := tmp_path / "in.json").write_text('{"data": [{"X": [1]}, {"X": [2]}, {"X": [3, 4]}]}')
    await prepare_traffic(target := Recorder(), Model("m"), Inputs([path], batch_size=2), 60)
    assert target.requests == [[[1], [2]], [[2], [2]], [[3, 4], [3, 4]]]


async def test_made_up_inputs_take_the_given_shape():
    traffic = await prepare_traffic(target := Recorder(), Model("m"), Inputs(zeros=True, shapes={"X": [3]}), 60)
    assert (target.requests[0], traffic.notes) == ([[0, 0, 0]], [])
    assert "--shape" in (await prepare_traffic(target, Model("m"), Inputs(), 60)).notes[0]


@pytest.mark.parametrize(
    ("config", "inputs", "words"),
    [
        (CONFIG, Inputs(batch_size=5), "max_batch_size of model 'm' is 4"),
        (CONFIG, Inputs(shapes={"X": [1, 3]}), "without a batch dimension"),
        (CONFIG, Inputs(shapes={"X": [999_999_999]}), "too large"),
        (CONFIG | {"sequence_batching": {}}, Inputs(), "sequences"),
    ],
)
async def test_requests_that_cannot_be_made_are_refused_with_the_reason(config, inputs, words):
    with pytest.raises(SetupError, match=words):
        await prepare_traffic(Recorder(config), Model("m"), inputs, 60)


def test_metadata_stands_in_for_a_config():
    def config_for(shape):
        config = config_from_metadata({"inputs": [{"name": "X", "datatype": "FP32", "shape": shape}]})
        return config["max_batch_size"] > 0, config["input"][0]["dims"]

    assert [config_for(shape) for shape in ([-1, 3], [2, 3], [-1])] == [(True, [3]), (False, [2, 3]), (False, [-1])]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("4", [4]), ("1:32", [1, 2, 4, 8, 16, 32]), ("1:6", [1, 2, 4, 6]), ("2:7:2", [2, 4, 6]), ("8,1:2", [8, 1, 2])],
)
def test_levels_double_unless_they_have_a_step(text, expected):
    assert levels(whole(1, 100))(text) == expected


@given(st.text("0123456789:,.- ms", max_size=12))
def test_any_text_is_a_value_in_range_or_a_clear_refusal(text):
    for read in (levels(whole(1, 10_000)), lambda text: [duration()(text)]):
        try:
            assert min(read(text)) > 0
        except argparse.ArgumentTypeError as error:
            assert "expected" in str(error)


def test_a_time_needs_its_unit():
    assert [duration()(text) for text in ("50ms", "1.5 S", "5m")] == [0.05, 1.5, 300]
    with pytest.raises(argparse.ArgumentTypeError, match="with its unit"):
        duration()("50")


def test_input_data_may_be_for_one_of_several_models():
    flags = argparse.Namespace(input_data=["a=one.json", "x=y.json", "zero"], shape=[], batch_size=1)
    assert [list(map(str, inputs_for(model, ["a", "b"], flags).paths)) for model in "ab"] == [
        ["one.json", "x=y.json"],
        ["x=y.json"],
    ]

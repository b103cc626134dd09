"""Who runs when: priorities, queue policies, the rate limiter, warmup, and batches of unlike lengths."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from kit.processes import eventually
from kit.repository import BATCHED, DECOUPLED, X_TO_Y, add_model, add_python, parameter, tensor
from kit.server import floats, json_request, serving

RANKED = """dynamic_batching {
    priority_levels: 3 default_priority_level: 2
    default_queue_policy { allow_timeout_override: true max_queue_size: 3 }
    priority_queue_policy { key: 1 value { allow_timeout_override: true timeout_action: DELAY } }
}"""
NEEDS_THE_LOCK = 'instance_group { rate_limiter { resources { name: "lock" count: 1 } } }'
WARMUP = """model_warmup {
    name: "sample" batch_size: 2 count: 3 inputs { key: "X" value { data_type: TYPE_FP32 dims: [1] zero_data: true } }
}"""
WAITS_FOR_THREE = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 600000000 }\n"
PADDED = WAITS_FOR_THREE + X_TO_Y + parameter("inferbus.pad", "X=100") + parameter("inferbus.pad.max_waste", 2)
RAGGED = f"""{WAITS_FOR_THREE}
{tensor("input", "X", more="allow_ragged_batch: true")} {tensor("output", "Y")} {tensor("output", "END", dims=[1])}
batch_input {{ kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ENDS" data_type: TYPE_FP32 source_input: "X" }}
batch_output {{ kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "Y" source_input: "X" }}"""
UNLIKE = [floats([1]), floats([1, 2]), floats([1, 2, 3])]


def ragged_file():
    """Y = -X, and END is ENDS as a column."""
    shapes = {"X": ["all"], "ENDS": ["batch"], "Y": ["all"], "END": ["batch", 1]}
    x, ends, y, end = (helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in shapes.items())
    nodes = [helper.make_node("Neg", ["X"], ["Y"]), helper.make_node("Flatten", ["ENDS"], ["END"])]
    graph = helper.make_graph(nodes, "graph", [x, ends], [y, end])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    add_python(repository, "ranked", config=f"max_batch_size: 1 {X_TO_Y} {RANKED} {NEEDS_THE_LOCK}")
    add_python(repository, "warm", config=BATCHED + WARMUP + NEEDS_THE_LOCK)
    in_order = "dynamic_batching { preserve_ordering: true } instance_group { count: 2 }"
    add_python(repository, "ordered", config=BATCHED + in_order)
    add_python(repository, "padded", config=PADDED)
    add_python(repository, "padded_stream", "streamer", PADDED + DECOUPLED)
    add_model(repository, "ragged", RAGGED, {"model.onnx": ragged_file()})
    add_python(repository, "cold", config=BATCHED + WARMUP.replace('"X"', '"misnamed"'))
    add_python(repository, "greedy", config=BATCHED + NEEDS_THE_LOCK.replace("count: 1", "count: 2"))
    flags = "--rate-limit=execution_count", "--rate-limit-resource=lock:1", "--exit-on-error=false"
    with serving(command, repository, *flags) as running:
        yield running


def post(server, model, **parameters):
    return server.post(f"/v2/models/{model}/infer", json_request(1, parameters={"do": "count runs", **parameters}))


def turn_of(call):
    return call.result().json["outputs"][0]["data"][0]


@pytest.fixture
def queue_up(server, threads, gate):
    """Makes the ranked model busy. Gives a function that returns once another request waits in the worker."""
    calls = [threads.submit(post, server, "ranked", **gate.parameters)]
    gate.wait_until("entered")
    server.wait_for_pending("ranked", 0)

    def add(**parameters):
        calls.append(threads.submit(post, server, "ranked", **parameters))
        server.wait_for_pending("ranked", len(calls) - 1)
        assert post(server, "ranked", priority=-1).status == 400  # so all before it have left the shared queue
        return calls[-1]

    return add


def test_a_lower_level_runs_first_and_a_delayed_request_goes_to_the_back_of_its_own(queue_up, gate):
    low, usual, delayed, urgent = (
        queue_up(**asked) for asked in ({"priority": 3}, {}, {"priority": 1, "timeout": 1}, {"priority": 1})
    )
    gate.open()
    assert sorted([low, usual, delayed, urgent], key=turn_of) == [urgent, delayed, usual, low]


def test_a_timeout_and_a_full_level_refuse_while_the_model_is_still_busy(server, queue_up, gate):
    late = post(server, "ranked", timeout=1)
    server.wait_for_pending("ranked", 0)
    waiting = [queue_up() for _ in range(3)]
    surplus = post(server, "ranked")
    assert (late.status, "timeout expired" in late.json["error"]) == (503, True)
    assert (surplus.status, "max_queue_size of 3" in surplus.json["error"]) == (503, True)
    gate.open()
    assert np.diff([turn_of(call) for call in waiting]).tolist() == [1, 1]
    eventually(lambda: server.metric("nv_inference_request_failure", model="ranked", reason="REJECTED") == 2)


def test_preserve_ordering_holds_an_answer_until_earlier_ones_have_gone(server, threads, gate):
    first = threads.submit(post, server, "ordered", **gate.parameters)
    gate.wait_until("entered")
    second = threads.submit(post, server, "ordered")
    eventually(lambda: server.statistics("ordered")["execution_count"] == 1)
    assert not second.done()
    gate.open()
    assert (first.result().status, second.result().status) == (200, 200)


def test_warmup_runs_each_sample_before_the_first_request_and_is_not_counted(server):
    assert server.statistics("warm")["execution_count"] == 0
    assert post(server, "warm").json["outputs"][0]["data"] == [2 * 3 + 1]


def test_a_model_waits_for_a_resource_that_another_holds_even_if_that_one_dies(server, threads, gate):
    holder = threads.submit(post, server, "warm", do="exit", **gate.parameters)
    gate.wait_until("entered")
    waiter = threads.submit(post, server, "ranked")
    server.wait_for_pending("ranked", 1)
    assert (post(server, "ranked", priority=-1).status, waiter.done()) == (400, False)
    gate.open()
    assert (holder.result().status, waiter.result().status) == (500, 200)


@pytest.mark.parametrize(("model", "words"), [("cold", "sample"), ("greedy", "needs 2 of 'lock'")])
def test_a_failed_warmup_or_an_impossible_need_fails_the_load(server, model, words):
    (row,) = (row for row in server.post("/v2/repository/index").json if row["name"] == model)
    assert (row["state"], words in row["reason"]) == ("UNAVAILABLE", True)


def test_a_ragged_batch_is_told_where_each_request_ends_and_is_scattered_again(server, threads):
    answers = list(threads.map(lambda x: server.infer("ragged", {"X": x}), UNLIKE))
    assert [answer["Y"].tolist() for answer in answers] == [(-x).tolist() for x in UNLIKE]
    ends, sizes = zip(*sorted((answer["END"].item(), answer["Y"].size) for answer in answers), strict=True)
    assert list(ends) == np.cumsum(sizes).tolist()


def test_padding_fills_to_the_longest_and_trims_each_answer(server, threads):
    answers = threads.map(lambda x: server.infer("padded", {"X": x}, parameters={"do": "sum"})["Y"].tolist(), UNLIKE)
    assert list(answers) == [[[201]], [[103, 103]], [[6, 6, 6]]]


def test_a_trimmed_answer_keeps_its_parameters(server, threads):
    def call(x):
        return server.post("/v2/models/padded/generate", {"X": x.tolist(), "do": "return parameters"}).json["do"]

    assert list(threads.map(call, UNLIKE)) == ["return parameters"] * 3


def test_padding_also_trims_what_a_decoupled_model_sends(server):
    with server.stream() as stream:
        for x in UNLIKE:
            stream.send("padded_stream", x, parameters={"count": 1})
        assert sorted(stream.next().tolist() for _ in UNLIKE) == [x.tolist() for x in UNLIKE]

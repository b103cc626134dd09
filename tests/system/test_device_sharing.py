"""Models that share the CPU's cores, or one process."""

import os
import time

import psutil
import pytest
from onnx import TensorProto, helper

from kit.processes import eventually, is_running
from kit.repository import BATCHED, Gate, add_model, add_python, parameter
from kit.server import floats, serving

BATCHES = BATCHED + "dynamic_batching {}"
GROUP = "process-group-small"


def negating():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1]) for name in "XY")
    graph = helper.make_graph([helper.make_node("Neg", ["X"], ["Y"])], "graph", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return {"model.onnx": model.SerializeToString()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("sharing") / "models"
    add_python(repository, "heavy", config=BATCHES)
    add_python(repository, "light", config=BATCHED + parameter("inferbus.latency_target_ms", 0.001))
    elastic = parameter("inferbus.max_instances", 2) + parameter("inferbus.shrink_after_secs", 0.5)
    add_python(repository, "elastic", config=BATCHED + elastic)
    for name, files in {"one": negating(), "two": negating(), "broken": {"model.onnx": "no model"}}.items():
        add_model(repository, name, parameter("inferbus.process_group", "small"), files)
    with serving("serve", repository, "--model-control-mode=explicit", "--load-model=heavy") as running:
        yield running


def ask(server, model, **parameters):
    return server.infer(model, {"X": floats([1])}, parameters=parameters)["Y"].item()


def load(server, model):
    return server.post(f"/v2/repository/models/{model}/load")


def unload(server, model):
    before = server.log.count(f"unloaded model '{model}'")
    server.post(f"/v2/repository/models/{model}/unload")
    eventually(lambda: server.log.count(f"unloaded model '{model}'") > before)


def batch_sizes(server, gate, threads):
    held = threads.submit(ask, server, "heavy", **gate.parameters)
    gate.wait_until("entered")
    server.wait_for_pending("heavy", 0)  # or the figure of the last round could pass for this one's
    asked = [threads.submit(ask, server, "heavy", do="count batch") for _ in range(4)]
    server.wait_for_pending("heavy", 4)
    gate.open()
    held.result()
    return {each.result() for each in asked}


def test_beside_a_model_with_a_target_others_run_small_batches_at_a_lower_priority(server, tmp_path, threads):
    def niceness(model):
        return psutil.Process(int(ask(server, model, do="name process"))).nice() - os.nice(0)

    assert (batch_sizes(server, Gate(tmp_path / "alone"), threads), niceness("heavy")) == ({4}, 0)
    load(server, "light")
    assert batch_sizes(server, Gate(tmp_path / "beside"), threads) == {1}
    assert niceness("heavy") > niceness("light") == 0
    unload(server, "light")
    assert batch_sizes(server, Gate(tmp_path / "alone again"), threads) == {4}


def test_a_batch_is_held_while_an_urgent_one_runs_but_not_for_ever(server, gate, tmp_path, threads):
    load(server, "light")
    slow = Gate(tmp_path / "slow")  # teaches the worker that this model's batches are worth a long wait
    teaching = threads.submit(ask, server, "heavy", **slow.parameters)
    slow.wait_until("entered")
    time.sleep(0.5)
    slow.open()
    teaching.result()
    urgent = threads.submit(ask, server, "light", **gate.parameters)
    gate.wait_until("entered")
    began = time.monotonic()
    assert ask(server, "heavy") == 1
    assert time.monotonic() - began > 0.03
    gate.open()
    assert urgent.result() == 1
    unload(server, "light")


def test_instances_are_added_while_the_queue_is_backed_up_and_ended_once_spare(server, gate, threads):
    load(server, "elastic")
    held = threads.submit(ask, server, "elastic", do="name process", **gate.parameters)
    gate.wait_until("entered")
    added = psutil.Process(int(ask(server, "elastic", do="name process")))
    gate.open()
    assert held.result() != added.pid
    eventually(lambda: not is_running(added))
    assert ask(server, "elastic", do="name process") == held.result()


def test_models_of_a_group_share_a_process_that_lives_as_long_as_any_of_them(server):
    assert [load(server, name).status for name in ("one", "broken", "two")] == [200, 400, 200]
    (host,) = server.descendants(GROUP)
    assert ask(server, "one") == ask(server, "two") == -1
    unload(server, "one")
    descriptors = host.num_fds()
    load(server, "one")
    unload(server, "one")
    eventually(lambda: host.num_fds() <= descriptors)
    assert (ask(server, "two"), server.descendants(GROUP)) == (-1, [host])
    unload(server, "two")
    assert not is_running(host)


def test_when_a_shared_process_dies_all_its_models_come_back_in_one(server):
    load(server, "one")
    load(server, "two")
    (host,) = server.descendants(GROUP)
    host.kill()
    assert ask(server, "one") == ask(server, "two") == -1
    assert len(server.descendants(GROUP)) == 1
    assert "is shared by the group 'small', and was ended by signal 9" in server.log

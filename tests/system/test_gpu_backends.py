"""What only a pretended GPU can show: the order of its work, and failures on demand."""

import dataclasses
import json
import threading
from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from tritonclient.utils import InferenceServerException

from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.system.errors import LoadError
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.catalog import create_backend
from inferbus_workers.backends.cuda.graphs import MAX_GRAPHS, Graphs
from inferbus_workers.backends.cuda.settings import read_settings
from kit.gpu import FOURS, ON_GPU, TOGETHER, Rig, add_plan, is_installed, onnx_model, reason_of
from kit.processes import eventually
from kit.repository import add_model, tensor

NEGATE = onnx_model([("Neg", ["X"], "Y")], {"X": ["n", "m"]}, {"Y": ["n", "m"]})
TABLE = numpy_helper.from_array(np.array([10, 20], np.float32), "table")
LOOK_UP = onnx_model([("Gather", ["table", "X"], "Y")], {"X": (TensorProto.INT64, ["n"])}, {"Y": ["n"]}, [TABLE])
PROFILE = {"X": [[1, 1], [4, 1], [4, 2**20]]}
LARGEST = 2**16  # bytes of one allocation


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("gpu"), is_fake=True)


@pytest.fixture(scope="module")
def server(rig):
    add_plan(rig.repository, "at_once", f"max_batch_size: 4 dynamic_batching {{}} {ON_GPU}{TOGETHER}", NEGATE, PROFILE)
    for name in ("fours", "marked", "packed"):
        add_plan(rig.repository, name, FOURS + ON_GPU + TOGETHER, NEGATE, PROFILE)
    add_plan(
        rig.repository,
        "look_up",
        tensor("input", "X", "INT64") + tensor("output", "Y") + ON_GPU,
        LOOK_UP,
        {"X": [[1], [1], [4]]},
    )
    add_model(rig.repository, "onnx", ON_GPU + TOGETHER, {"model.onnx": NEGATE})
    rig.build_plans()
    marked, packed = (rig.repository / name / "1" / "model.plan" for name in ("marked", "packed"))
    marked.write_text(json.dumps(json.loads(marked.read_text()) | {"host_code": True}))
    packed.write_text(packed.read_text().replace("LINEAR", "CHW2"))
    faults = {"FAKE_CUDA_LARGEST": str(LARGEST), "FAKE_ORT_BROKEN": "CUDAExecutionProvider"}
    flag = "--backend-config=tensorrt,version-compatible=true"
    with rig.serve(flag, FAKE_CUDA_BUSY=str(rig.folder / "busy"), **faults) as running:
        yield running


@pytest.fixture
def busy(rig, threads):
    (path := rig.folder / "busy").touch()
    yield path
    path.unlink(missing_ok=True)


def negates(server, model, shape):
    x = np.random.default_rng().random(shape, np.float32)
    return np.array_equal(server.infer(model, {"X": x})["Y"], -x)


def test_a_full_batch_is_copied_while_the_only_instance_computes_and_a_partial_one_waits_to_grow(
    rig, server, threads, busy
):
    answers = [threads.submit(negates, server, "at_once", (1, 5))]
    eventually(lambda: rig.events("enqueue [(1, 5)]"))
    answers.append(threads.submit(negates, server, "at_once", (3, 7)))
    server.wait_for_pending("at_once", 1)
    answers.append(threads.submit(negates, server, "at_once", (1, 7)))
    eventually(lambda: f"upload of {4 * 7 * 4}" in rig.events())
    assert not rig.events("enqueue [(4, 7)]")
    busy.unlink()
    assert all(answer.result() for answer in answers)
    assert rig.events("enqueue [(4, 7)]")


def test_a_batch_too_large_for_the_gpu_runs_in_halves(rig, server, threads):
    width = LARGEST // 4 // 3
    assert all(threads.map(lambda _: negates(server, "fours", (1, width)), range(4)))
    assert len(rig.events(f"enqueue [(2, {width})]")) == 2


def test_a_request_too_large_for_the_gpu_fails_and_the_next_is_served(server):
    with pytest.raises(InferenceServerException, match="ran out of GPU memory"):
        negates(server, "at_once", (1, LARGEST))
    assert negates(server, "at_once", (1, 1))


def test_an_illegal_address_fails_its_request_and_a_new_process_serves_the_next(server):
    with pytest.raises(InferenceServerException, match="illegal memory access"):
        server.infer("look_up", {"X": np.array([99])})
    assert server.infer("look_up", {"X": np.array([1])})["Y"].tolist() == [20]


def test_a_provider_that_does_not_start_fails_the_load_and_never_leaves_the_model_on_the_cpu(server):
    assert "could not start CUDAExecutionProvider" in reason_of(server, "onnx")


def test_a_plan_with_host_code_loads_by_tritons_flag_and_one_with_packed_tensors_does_not(server):
    assert negates(server, "marked", (4, 1))
    assert "has the format CHW2" in reason_of(server, "packed")


def spec_for(**fields):
    config = config_to_json(config_from_json({"optimization": {}} | fields))
    return ModelSpec("m", 1, "", "", config, "m_0", "GPU", lanes=1, cores=1, threads=1)


@pytest.mark.parametrize(
    ("backend", "library", "words"),
    [
        ("onnxruntime", "onnxruntime-gpu", "needs CuPy|has no CUDAExecutionProvider"),
        ("pytorch", "torch", "without CUDA"),
    ],
)
def test_a_runtime_built_for_the_cpu_refuses_a_gpu(backend, library, words):
    if is_installed(library):
        pytest.skip("this one is built for CUDA")
    with pytest.raises(LoadError, match=words):
        create_backend(dataclasses.replace(spec_for(backend=backend), gpu=0))


def test_two_users_to_whom_pytorch_gives_the_same_stream_take_turns_on_it(monkeypatch, threads):
    from inferbus_workers.backends.pytorch import cuda_runner

    monkeypatch.setattr(cuda_runner, "torch", mock.MagicMock())  # whose every stream is the same
    first, second = (cuda_runner._Stream(None, read_settings(spec_for().config)) for _ in range(2))
    entered = threading.Event()

    def use_second():
        with second.finishing():
            entered.set()

    with first.finishing():
        done = threads.submit(use_second)
        assert not entered.wait(0.2)
    done.result()


def captured(graphs, *shapes):
    for shape in shapes:
        graphs.capture({"X": shape}, object)
    return [shape for shape in shapes if graphs.known({"X": shape})]


def test_a_graph_spec_chooses_the_shapes_that_get_graphs():
    wanted = [{"batch_size": 1}, {"batch_size": 4, "input": {"X": {"dim": [16]}}}]
    spec = spec_for(max_batch_size=8, optimization={"cuda": {"graph_spec": wanted}})
    assert captured(Graphs(spec, spec.config), (1, 3), (4, 16), (4, 8), (2, 16)) == [(1, 3), (4, 16)]


def test_an_instance_keeps_a_limited_number_of_graphs():
    spec = spec_for()
    assert len(captured(Graphs(spec, spec.config), *((size,) for size in range(99)))) == MAX_GRAPHS

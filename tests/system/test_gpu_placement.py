"""Real servers and processes, on pretended GPUs."""

import json

import pytest

from kit.fake_nvml import MIB, Machine, gpu
from kit.processes import eventually, inferbus
from kit.repository import BATCHED, add_ensemble, add_python, parameter, step
from kit.server import floats, json_request, serving

ON_0, ON_1 = (f"{BATCHED}instance_group {{ kind: KIND_GPU gpus: {index} }}" for index in (0, 1))
SIGNATURE = ("input", "output", "max_batch_size")
WAITS_FOR_EIGHT = "dynamic_batching { max_queue_delay_microseconds: 600000000 }"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("nvml"), gpu("a", 8000), gpu("b", 2000))


@pytest.fixture(scope="module")
def server(tmp_path_factory, machine):
    repository = tmp_path_factory.mktemp("gpus") / "models"
    for name, config in {
        "anywhere": BATCHED,
        "first": ON_0,
        "second": ON_1,
        "cramped": ON_0 + WAITS_FOR_EIGHT + parameter("room", 3),
        "large": ON_0 + parameter("mib", 3000),
        "too_large": ON_1 + parameter("mib", 3000),
        "modest": ON_1 + parameter("mib", 3000) + parameter("inferbus.cpu_fallback", "true"),
    }.items():
        add_python(repository, name, "tenant", config)
    add_ensemble(repository, "pair", step("first", {"X": "X"}, {"Y": "T"}), step("second", {"X": "T"}, {"Y": "Y"}))
    flags = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in ("anywhere", "pair", "cramped"))]
    with serving("serve", repository, *flags, **machine.variables) as running:
        yield running


def ask(server, model, **parameters):
    return server.infer(model, {"X": floats([1])}, parameters=parameters)["Y"].item()


def control(server, action, model):
    return server.post(f"/v2/repository/models/{model}/{action}")


def test_a_model_that_names_no_device_runs_on_every_gpu(server, gate, threads):
    (group,) = server.get("/v2/models/anywhere/config").json["instance_group"]
    assert (group["kind"], group["gpus"], group["count"]) == ("KIND_GPU", [0, 1], 1)
    held = threads.submit(ask, server, "anywhere", do="name gpu", **gate.parameters)
    gate.wait_until("entered")
    other = ask(server, "anywhere", do="name gpu")
    gate.open()
    assert {held.result(), other} == {0, 1}


def test_an_ensembles_steps_on_two_gpus_work_on_different_requests_at_once(server, gate, threads):
    before = server.statistics("first")["inference_count"]
    blocker = threads.submit(ask, server, "second", **gate.parameters)
    gate.wait_until("entered")
    asked = [threads.submit(ask, server, "pair") for _ in range(3)]
    eventually(lambda: server.statistics("first")["inference_count"] == before + 3)
    assert not any(each.done() for each in asked)
    gate.open()
    assert [each.result() for each in (blocker, *asked)] == [1] * 4


def test_a_batch_that_runs_out_of_memory_is_answered_in_parts(server, threads):
    assert list(threads.map(lambda _: ask(server, "cramped", do="count batch"), range(8))) == [2] * 8
    with pytest.raises(Exception, match="out of GPU memory on 8 rows; send fewer rows"):
        server.infer("cramped", {"X": floats(*[[1]] * 8)})


def test_a_fatal_cuda_error_replaces_the_process_and_fails_its_cause(server):
    before = ask(server, "first", do="name process")
    answer = server.post("/v2/models/first/infer", json_request(1, parameters={"do": "stray"}))
    assert answer.status == 500 and "fatal CUDA error (CUDA error: an illegal memory access" in answer.json["error"]
    assert ask(server, "first", do="name process") != before


def test_a_models_measured_size_decides_its_next_load(server, machine):
    assert control(server, "load", "large").status == 200
    control(server, "unload", "large")
    server.wait_for_log("unloaded model 'large'")
    machine.change(0, foreign=2500 * MIB)
    refusal = control(server, "load", "large").json["error"]
    machine.change(0, foreign=0)
    assert "needs 2.9 GiB (as measured), and 5.4 GiB of 7.8 GiB is free; 2.9 GiB is kept for a reload" in refusal


def test_a_model_that_runs_out_while_loading_is_refused_or_if_it_opts_in_runs_on_the_cpu(server):
    refusal = control(server, "load", "too_large").json["error"]
    assert "does not fit on GPU 1 (Card b): it ran out while loading, though 2.0 GiB of 2.0 GiB is free" in refusal
    assert control(server, "load", "modest").status == 200
    assert ask(server, "modest", do="name gpu") == -1
    assert [group["kind"] for group in server.get("/v2/models/modest/config").json["instance_group"]] == ["KIND_CPU"]


def test_an_override_that_only_names_a_kind_moves_the_model(server):
    config = {"backend": "python", **{key: server.get("/v2/models/first/config").json[key] for key in SIGNATURE}}
    for group, on_gpu in (({}, True), ({"kind": "KIND_CPU"}, False)):
        override = json.dumps(config | {"instance_group": [group]})
        server.post("/v2/repository/models/modest/load", {"parameters": {"config": override}})
        assert (ask(server, "modest", do="name gpu") >= 0) == on_gpu


def test_the_workers_of_up_report_each_chosen_gpu_once(repository, tmp_path):
    readings = {"foreign": 300 * MIB, "percent": 40, "milliwatts": 70_000, "limit_milliwatts": 250_000}
    machine = Machine(tmp_path / "nvml", gpu("a"), gpu("b", 1000, millijoules=9000, **readings))
    expected = {
        "nv_gpu_utilization": 0.4,
        "nv_gpu_memory_total_bytes": 1000 * MIB,
        "nv_gpu_memory_used_bytes": 300 * MIB,
        "nv_gpu_power_usage": 70,
        "nv_gpu_power_limit": 250,
        "nv_energy_consumption": 0,
    }
    with serving("up", repository, "--workers=2", "--gpus=1", "--metrics-interval-ms=50", **machine.variables) as up:
        eventually(lambda: {name: up.metric(name) for name in expected} == expected)
        machine.change(1, millijoules=11_500, milliwatts=None)
        eventually(lambda: up.metric("nv_energy_consumption", gpu_uuid="GPU-bbbbbbbb") == 2.5)
        eventually(lambda: up.metric("nv_gpu_power_usage") is None)


def test_without_a_gpu_kind_gpu_fails_clearly_unless_a_flag_moves_it_to_the_cpu(repository):
    add_python(repository, "m", "tenant", ON_0)
    ports = [f"--{service}-port=0" for service in ("http", "grpc", "metrics")]
    failed = inferbus("serve", f"--model-repository={repository}", *ports, CUDA_VISIBLE_DEVICES="")
    assert failed.returncode and "asks for KIND_GPU, but this worker has no GPU (" in failed.stderr
    assert "pass --gpu-models-on-cpu" in failed.stderr
    with serving("serve", repository, "--gpu-models-on-cpu", CUDA_VISIBLE_DEVICES="") as server:
        assert ask(server, "m", do="name gpu") == -1

import importlib.machinery
import os
import sys
import types

import pytest

from inferbus.system.errors import LoadError
from inferbus_workers.devices import groups, nvml
from inferbus_workers.devices.inventory import DeviceOptions, Devices
from inferbus_workers.devices.memory import Claim, DoesNotFit
from inferbus_workers.executor.device_placement import CONTEXT_BYTES, DevicePlacement
from inferbus_workers.repository.folders import read_model
from inferbus_workers.tools.check import settings
from inferbus_workers.tools.check.paths import check_path
from kit.fake_nvml import MIB, Machine, gpu, load_fake
from kit.repository import BATCHED, add_model, add_python, parameter

FALLBACK = parameter("inferbus.cpu_fallback", "true")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", load_fake())
    monkeypatch.setenv("FAKE_NVML", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Machine(tmp_path, gpu("a", 8000), gpu("b", 2000))


@pytest.fixture
def devices(machine):
    return Devices(DeviceOptions("all"))


@pytest.fixture
def placement(repository, devices):
    def make(config, name="m", file=None, on=devices):
        folder = add_model(repository, name, config, file) if file else add_python(repository, name, config=config)
        return DevicePlacement(read_model(name, folder)[0], on, 4)

    return make


def needs(mib, group="gpus: 0"):
    return f"{BATCHED}instance_group {{ {group} }}" + parameter("inferbus.gpu_memory_bytes", mib * MIB)


def places(plans):
    return [(plan.spec.instance_kind, plan.spec.gpu, plan.spec.instances, plan.visible_gpus) for plan in plans]


def loaded(memory, model, mib):
    memory.take(claim := Claim(model, mib * MIB))
    claim.loading, claim.measured = False, mib * MIB
    return claim


async def test_a_runtime_has_a_process_on_each_device_that_sees_only_that(placement):
    groups = "instance_group [{ kind: KIND_GPU count: 2 }, { kind: KIND_GPU gpus: 1 }, { kind: KIND_CPU count: 1 }]"
    plans = await placement(groups, file={"model.onnx": "x"}).claim()
    assert places(plans) == [("GPU", 0, 2, "GPU-aaaaaaaa"), ("GPU", 0, 3, "GPU-bbbbbbbb"), ("CPU", None, 1, "")]
    assert len({instance.name for plan in plans for instance in plan.instances}) == 6


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ("", [("GPU", 0), ("GPU", 1)]),
        ("instance_group { gpus: 1 count: 2 }", [("GPU", 1), ("GPU", 1)]),
        ("instance_group { gpus: 5 }", [("CPU", None)]),
        ("instance_group { kind: KIND_MODEL }", [("MODEL", None)]),
        ("instance_group [{ kind: KIND_CPU }, { kind: KIND_GPU passive: true }]", [("CPU", None)]),
    ],
)
async def test_a_python_model_sees_every_gpu_and_is_told_its_own(placement, group, expected):
    plans = await placement(BATCHED + group).claim()
    assert places(plans) == [(*each, 1, "GPU-aaaaaaaa,GPU-bbbbbbbb") for each in expected]


async def test_a_python_instance_on_a_mig_slice_sees_only_that(machine, placement):
    machine.change(0, slices=[gpu("x", uuid="MIG-x"), gpu("y", uuid="MIG-y")])
    plans = await placement(BATCHED + "instance_group { gpus: 1 }", on=Devices(DeviceOptions("all"))).claim()
    assert places(plans) == [("GPU", 0, 1, "MIG-y")]


async def test_a_model_without_a_kind_stays_on_the_cpu_if_its_runtime_has_no_cuda(placement):
    assert places(await placement("", file={"model.xml": "x"}).claim()) == [("CPU", None, 1, "")]


@pytest.mark.parametrize(
    ("file", "installed", "kinds"),
    [
        ("model.onnx", "onnxruntime_gpu-1.32.0.dist-info/METADATA", ["GPU", "GPU"]),
        ("model.onnx", "onnxruntime-1.32.0.dist-info/METADATA", ["CPU"]),
        ("model.pt", "torch/lib/libtorch_cuda.so", ["GPU", "GPU"]),
        ("model.pt", "torch/lib/libtorch_cpu.so", ["CPU"]),
    ],
)
async def test_a_model_without_a_kind_follows_the_build_of_its_runtime(
    placement, tmp_path, monkeypatch, file, installed, kinds
):
    (path := tmp_path / "site" / installed).parent.mkdir(parents=True)
    path.touch()
    torch = importlib.machinery.ModuleSpec("torch", None, origin=str(tmp_path / "site/torch/__init__.py"))
    with monkeypatch.context() as patch:
        patch.setattr(groups, "_has_cuda_build", groups._has_cuda_build.__wrapped__)
        patch.setitem(sys.modules, "torch", types.SimpleNamespace(__spec__=torch))
        patch.setattr(sys, "path", [str(tmp_path / "site")])
        model = placement(BATCHED, file={file: "x"})
    assert [plan.spec.instance_kind for plan in await model.claim()] == kinds


@pytest.mark.parametrize(
    ("has_driver", "group", "words"),
    [(False, "", "no NVIDIA driver"), (True, "gpus: 2", "no GPU 2, only GPU 0"), (True, "gpus: 1", None)],
)
def test_check_warns_of_a_gpu_that_this_machine_lacks(machine, repository, monkeypatch, has_driver, group, words):
    monkeypatch.setattr(nvml, "has_driver", lambda: has_driver)
    monkeypatch.setattr(settings, "_devices", Devices)
    add_model(repository, "m", f"\ninstance_group {{ kind: KIND_GPU {group} }}", {"model.plan": "x"})
    found = [(f.severity, f.line, words in f.message) for f in check_path(repository) if "KIND_GPU" in f.message]
    assert found == ([("warning", 2, True)] if words else [])


@pytest.mark.parametrize(
    ("config", "file", "words"),
    [
        ("instance_group { kind: KIND_GPU gpus: 2 }", "model.onnx", r"no GPU 2, only GPU 0 \(Card a\), GPU 1"),
        ("instance_group { kind: KIND_GPU }", "model.xml", "openvino runs only on the CPU"),
        ("instance_group { kind: KIND_GPU count: 600 }", "model.onnx", "comes to 1200 instances"),
        ("instance_group { count: 3 }" + parameter("inferbus.max_instances", 2), "model.onnx", "is below the count"),
        (parameter("inferbus.max_instances", 2.5), "model.onnx", "expected a whole number"),
        (parameter("inferbus.latency_target_ms", "nan"), "model.onnx", "expected milliseconds"),
        (parameter("inferbus.process_group", "g"), "model.py", "needs its own process"),
        ("sequence_batching {}" + parameter("inferbus.max_instances", 2), "model.py", "sequence_batching"),
    ],
)
def test_what_cannot_be_placed_is_refused_by_name(placement, config, file, words):
    with pytest.raises(LoadError, match=words):
        placement(config, file={file: "x"})


async def test_a_model_that_does_not_fit_is_refused_with_the_numbers(machine, placement):
    machine.change(0, foreign=3000 * MIB)
    words = r"GPU 0 \(Card a\): it needs 5.9 GiB .* 4.9 GiB of 7.8 GiB is free; that is 1000 MiB too little"
    with pytest.raises(DoesNotFit, match=words):
        await placement(needs(6000)).claim()


async def test_a_first_estimate_is_the_weights_and_a_context(devices, placement):
    files = {"model.onnx": b"x" * 10, "model.onnx.data": b"x" * 100, "notes.txt": b"x" * 1000}
    await placement("instance_group { kind: KIND_GPU gpus: 0 count: 4 }", file=files).claim()
    assert devices.gpus[0].memory.by_model() == {"m": CONTEXT_BYTES + 110}


async def test_room_is_made_before_a_model_is_refused(machine, placement):
    machine.change(0, foreign=3000 * MIB)
    asked = []

    async def make_room(device, size):
        asked.append((device.index, size))
        machine.change(0, foreign=0)
        return True

    devices = Devices(DeviceOptions("all"), make_room=make_room)
    assert [plan.device.index for plan in await placement(needs(6000), on=devices).claim()] == [0]
    with pytest.raises(DoesNotFit):  # not even on the empty GPU
        await placement(needs(2001, "gpus: 1"), "other", on=devices).claim()
    assert asked == [(0, 1000 * MIB)]


async def test_a_gpu_that_is_too_small_is_left_out_unless_it_was_listed(placement):
    anywhere = placement(needs(3000, "kind: KIND_GPU"))
    assert [plan.device.index for plan in await anywhere.claim()] == [0]
    assert anywhere.config.instance_group[0].gpus == [0]
    anywhere.release()
    with pytest.raises(DoesNotFit, match="GPU 1"):
        await placement(needs(3000, "gpus: [0, 1]")).claim()


@pytest.mark.parametrize(("mib", "kinds"), [(3000, ["GPU", "CPU"]), (9000, ["CPU"])])
async def test_a_model_may_opt_for_a_cpu_instance_in_place_of_those_that_do_not_fit(placement, mib, kinds):
    plans = await placement(needs(mib, "gpus: [0, 1]") + FALLBACK).claim()
    assert [plan.spec.instance_kind for plan in plans] == kinds


async def test_an_added_instance_goes_to_the_emptiest_gpu_with_room_and_last_to_the_cpu(machine, placement):
    machine.change(0, foreign=5000 * MIB)
    model = placement(needs(600, "kind: KIND_GPU") + FALLBACK)
    plans = await model.claim()
    while plan := model.claim_another("more", plans):
        plans.append(plan)
    assert [plan.spec.gpu for plan in plans] == [0, 1, 0, 1, 0, 0, None]


def test_room_is_kept_for_reloading_the_largest_model_and_a_reload_may_use_it(machine, devices):
    memory = devices.gpus[0].memory
    loaded(memory, "large", 3000)
    machine.change(0, foreign=3000 * MIB)
    assert memory.shortage(Claim("small", 2000 * MIB)) == (0, "")
    lacking, words = memory.shortage(Claim("small", 2001 * MIB))
    assert lacking == MIB and "2.9 GiB is kept for a reload" in words
    assert memory.shortage(Claim("small", 2000 * MIB + 1))[1].endswith("that is 1 MiB too little")
    assert memory.shortage(Claim("large", 5000 * MIB)) == (0, "")


def test_a_model_that_could_never_have_two_copies_is_not_refused_for_that(devices):
    assert devices.gpus[0].memory.shortage(Claim("huge", 7000 * MIB)) == (0, "")


def test_loads_under_way_and_declared_memory_that_is_yet_to_be_taken_are_not_given_away(machine):
    memory = Devices(DeviceOptions("all", keeps_reload_room=False, usable_shares={0: 0.5})).gpus[0].memory
    memory.take(claim := Claim("first", 0, declared=3000 * MIB, pids=[os.getpid()]))
    assert memory.shortage(Claim("second", 1500 * MIB))[0] == 500 * MIB
    machine.allocate(0, os.getpid(), 1000)
    memory.measure(claim)
    assert memory.shortage(Claim("second", 1500 * MIB))[0] == 500 * MIB
    memory.release(claim)
    assert memory.shortage(Claim("second", 1500 * MIB))[0] == 0


@pytest.mark.parametrize(("pid_offset", "alone", "mib"), [(0, False, 700), (5, True, 700), (5, False, 100)])
def test_a_load_is_measured_by_its_processes_or_else_by_the_gpus_growth(machine, devices, pid_offset, alone, mib):
    machine.change(0, pid_offset=pid_offset, foreign=50 * MIB)
    memory = devices.gpus[0].memory
    memory.take(claim := Claim("m", 100 * MIB, pids=[os.getpid()]))
    if not alone:
        memory.take(Claim("other", 0))
    machine.allocate(0, os.getpid(), 700)
    memory.measure(claim)
    memory.release(claim)
    assert memory.size_of(Claim("m", 100 * MIB)) == mib * MIB
    assert memory.size_of(Claim("m", 200 * MIB)) == 200 * MIB  # its files have changed


def test_a_gpu_that_hides_its_memory_refuses_nothing(machine, devices):
    machine.change(0, total=None)
    assert devices.gpus[0].memory.shortage(Claim("m", 2**50)) == (0, "")

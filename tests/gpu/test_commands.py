"""`inferbus optimize` and `inferbus doctor`."""

import json

import numpy as np
import pytest

from kit import networks
from kit.processes import inferbus
from kit.repository import add_model, parameter, tensor
from kit.wheels import add_wheel

PORTS = tensor("input", "X", dims=(3, -1, -1)) + tensor("output", "Y", dims=(10,))
CONFIG = f'platform: "onnxruntime_onnx" max_batch_size: 4 {PORTS} {parameter("intra_op_thread_count", 1)}'


def add_classifier(rig, name):
    return add_model(rig.repository, name, CONFIG, {"model.onnx": networks.classifier(side="side").SerializeToString()})


def test_plans_are_served_beside_the_onnx_version_that_they_came_from(rig):
    rig.require("tensorrt", "cupy", "onnxruntime")
    folder = add_classifier(rig, "planned")
    (folder / "config.pbtxt").write_text(f"{CONFIG} version_policy {{ all {{}} }} instance_group {{ kind: KIND_CPU }}")
    np.save(samples := rig.folder / "images.npy", networks.images(40))
    for precision in ("fp16", "int8"):
        flags = ["--tensorrt", f"--precision={precision}", "--shape=X=1x3x4x4:4x3x8x8:4x3x16x16", "--json"]
        done = inferbus("optimize", folder, *flags, "--samples", samples, **rig.variables)
        assert done.returncode == 0 and json.loads(done.stdout)["converted_device"] == "GPU", done.stderr
    with rig.serve() as server:
        assert server.get("/v2/models/planned/versions/3/config").json["backend"] == "tensorrt"
        original, *plans = (server.infer("planned", {"X": networks.images(4, 16)}, model_version=v)["Y"] for v in "123")
    assert all(0 < np.linalg.norm(each - original) < 0.05 * np.linalg.norm(original) for each in plans)


def test_an_fp16_version_can_be_measured_on_the_gpu(rig):
    rig.require("onnxruntime-gpu", "cupy")
    flags = ["--precision=fp16", "--gpus=0", "--dry-run", "--json"]
    done = inferbus("optimize", add_classifier(rig, "halved"), *flags, **rig.variables)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["original_device"] == report["converted_device"] == "GPU" and report["errors"][0]["error"] > 0


@pytest.mark.parametrize(
    ("backend", "library"),
    [("python", "cupy"), ("tensorrt", "tensorrt"), ("onnxruntime", "onnxruntime-gpu"), ("pytorch", "torch")],
)
def test_doctor_tries_a_backend_on_the_gpu(rig, backend, library):
    rig.require(library)
    variables = dict(rig.variables)
    if rig.is_fake:  # doctor asks the wheels what they were built for
        (wheels := rig.folder / backend).mkdir()
        for name, file in (
            ("onnxruntime_gpu", "onnxruntime/capi/build_and_package_info.py"),
            ("torch", "torch/version.py"),
        ):
            add_wheel(wheels, name, "1.0", {file: "cuda = '13.0'"})
        variables["PYTHONPATH"] += f":{wheels}"
    report = json.loads(inferbus("doctor", "--gpus=0", f"--backend={backend}", "--json", **variables).stdout)
    results = {trial["device"]: trial["result"] for trial in report["trials"]}
    assert results["GPU 0"] == "ok" and set(results.values()) == {"ok"}, report["findings"]
    assert "for CUDA up to" in report["machine"]["driver"] and report["gpus"][0]["total_mib"] > 0


@pytest.mark.parametrize(("backend", "on_gpu"), [("tensorrt", True), ("onnxruntime", False), ("pytorch", False)])
def test_the_benchmark_compares_a_served_model_with_its_bare_runtime(rig, backend, on_gpu):
    rig.require(*{"tensorrt": ["tensorrt", "cupy"], "onnxruntime": ["onnxruntime-gpu"], "pytorch": ["torch"]}[backend])
    tiny = ["--tokens=4", "--width=8", "--layers=1", "--seconds=0.3", f"--on-gpu={on_gpu or not rig.is_fake}"]
    done = inferbus("bench", "gpu", f"--backend={backend}", *tiny, "--json", **rig.variables)
    assert done.returncode == 0, done.stderr
    ((row,),) = json.loads(done.stdout).values()
    assert (row["backend"], row["right"], row["failed"], row["bare"] > 0) == (backend, True, 0, True)

import json
import os

import pytest

from inferbus_workers.tools.doctor.packages import Package, clashes, installed, unfit_for_gpus
from kit.processes import inferbus
from kit.wheels import add_wheel


def test_each_backend_is_tried_on_the_cpu():
    backends = ["python", "onnxruntime", "openvino"]
    done = inferbus("doctor", "--gpus=none", "--json", *(f"--backend={name}" for name in backends))
    report = json.loads(done.stdout)
    assert [(t["backend"], t["device"], t["result"]) for t in report["trials"]] == [(n, "CPU", "ok") for n in backends]
    assert done.returncode == 0 and "numpy" in report["packages"] and " at /" in report["machine"]["nats-server"]


def test_a_clash_a_crash_and_a_missing_gpu_are_each_an_error(tmp_path):
    crashes = "import os, sys; print('no libcudnn', file=sys.stderr); os.abort()"
    add_wheel(tmp_path, "onnxruntime_openvino", "1.32.0", {"onnxruntime/__init__.py": crashes})
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    flags = ["--gpus=all", "--backend=onnxruntime", "--backend=tensorrt"]
    done = inferbus("doctor", *flags, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    for words in ("and onnxruntime-openvino are both", "signal 6", "no libcudnn", "no GPU", "tensorrt was not tried"):
        assert words in done.stdout


def test_a_wheels_cuda_is_read_from_its_files_or_its_name(tmp_path, monkeypatch):
    add_wheel(tmp_path, "torch", "2.9.1", {"torch/version.py": "__all__ = ['cuda']\ncuda: Optional[str] = '12.8'\n"})
    add_wheel(
        tmp_path, "onnxruntime_gpu", "1.32.0", {"onnxruntime/capi/build_and_package_info.py": "cuda_version = '13.0'"}
    )
    add_wheel(tmp_path, "cupy_cuda12x", "14.3.0")
    monkeypatch.syspath_prepend(tmp_path)
    found = installed()
    assert [found[name].cuda for name in ("torch", "onnxruntime-gpu", "cupy-cuda12x", "numpy")] == [12, 13, 12, None]


SOUND = {
    "torch": Package("2.13.0", 13),
    "onnxruntime-gpu": Package("1.32.0", 13),
    "cupy-cuda13x": Package("14.2.0", 13),
    "tensorrt-cu13": Package("10.16.1", 13),
    "tensorrt-cu13-bindings": Package("10.16.1"),
}


@pytest.mark.parametrize(
    ("changes", "driver", "words"),
    [
        ({}, 13, []),
        ({}, 12, ["update the driver to 580"] * 4),
        ({"torch": Package("2.13.0+cpu")}, 13, ["this torch has no CUDA"]),
        ({"onnxruntime": Package("1.32.0")}, 13, ["pip uninstall -y onnxruntime-gpu onnxruntime"]),
        ({"cupy-cuda12x": Package("14.3.0", 12)}, 13, ["both installed", "different versions of CUDA"]),
        ({"tensorrt-cu13": Package("11.4.0", 13)}, 13, ["cannot use TensorRT 11"]),
        ({"cupy-cuda13x": None}, 13, ["need CuPy"]),
    ],
)
def test_each_known_clash_is_found(changes, driver, words):
    packages = {name: package for name, package in (SOUND | changes).items() if package}
    findings = [*clashes(packages), *unfit_for_gpus(packages, driver)]
    assert len(findings) == len(words)
    assert all(each in f"{finding.message} {finding.fix}" for finding, each in zip(findings, words, strict=True))

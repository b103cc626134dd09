"""The GPU code is tested against fakes, so each of their names must be one that the real libraries have."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kit import fake_cuda

BINDINGS = Path(sys.prefix, "gpu-bindings")
# All that TensorRT's bindings need of TensorRT in order to be imported.
ENTRY_POINTS = (
    *(f"createInfer{what}_INTERNAL" for what in ("Builder", "Refitter", "Runtime")),
    *(f"createNvOnnxParser{what}_INTERNAL" for what in ("", "Refitter")),
    *("getBuilderPluginRegistry", "getPluginRegistry", "getNvOnnxParserVersion", "initLibNvInferPlugins"),
)

pytestmark = pytest.mark.skipif(not BINDINGS.is_dir(), reason="run scripts/install-gpu-bindings, as make test does")


def compare(*arguments):
    script = fake_cuda.FOLDER.with_name("compare.py")
    return json.loads(subprocess.run([sys.executable, script, *arguments], stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("major", [10, 11])
def test_the_fake_tensorrt_has_only_names_and_parameters_of_the_real_bindings(major, tmp_path):
    (source := tmp_path / "empty.c").write_text("".join(f"void {name}(void) {{}}\n" for name in ENTRY_POINTS))
    libraries = [tmp_path / f"lib{name}.so.{major}" for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser")]
    for library in libraries:
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, f"-Wl,-soname,{library.name}"], check=True)
    found = compare("tensorrt", BINDINGS / f"tensorrt{major}", *libraries)
    assert found["wrong"] == []
    assert {"tensorrt.IExecutionContext.execute_async_v3", "tensorrt.Runtime.engine_host_code_allowed"} < {
        *found["seen"]
    }


def test_the_fake_cupy_has_only_names_and_parameters_of_the_real_one():
    found = compare("cupy", BINDINGS / "cupy")
    assert found["wrong"] == []
    assert {"cupy.cuda.runtime.memcpyAsync", "cupy.cuda.Memory.ptr", "cupy.cuda.Graph.launch"} < {*found["seen"]}


def test_the_fake_driver_has_only_functions_that_cudas_own_runtime_asks_the_driver_for():
    source = (fake_cuda.RUNTIMES / "fake_driver.py").read_text()
    (runtime,) = (BINDINGS / "cupy/cupy_backends/cuda/api").glob("runtime.*.so")  # it is linked into CuPy
    known = set(re.findall(rb"cu[A-Z]\w+", runtime.read_bytes()))
    assert set() < {name.encode() for name in re.findall(r"def (cu\w+)", source)} <= known


def test_the_fake_torch_cuda_has_only_names_and_parameters_of_the_real_one():
    found = compare("torch", Path(importlib.util.find_spec("torch").origin).parent.parent)
    assert found["wrong"] == []
    assert "torch.cuda.CUDAGraph.capture_begin" in found["seen"]

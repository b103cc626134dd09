"""A machine with a GPU, real or pretended, on which the same tests run."""

import ctypes
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from onnx import TensorProto, helper

from kit import fake_cuda, fake_nvml
from kit.processes import eventually
from kit.repository import add_model, parameter
from kit.server import serving

REQUIRED_VARIABLE = "GPU_TESTS_REQUIRE"  # names the libraries whose lack is a failure, and no reason to skip
ON_GPU = "instance_group { kind: KIND_GPU gpus: [0] }\n"
TOGETHER = parameter("inferbus.process_group", "all")
GRAPHS = "optimization { cuda { graphs: true } }\n"
FOURS = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 600000000 }\n"


@cache
def has_gpu():
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def is_installed(library):
    if library == "onnxruntime-gpu":
        return any(importlib.metadata.distributions(name=library))
    spec = importlib.util.find_spec(library)
    return bool(spec) and (
        library != "torch" or Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists()
    )


class Rig:
    def __init__(self, folder, is_fake):
        self.folder, self.is_fake, self.repository = folder, is_fake, folder / "models"
        self.repository.mkdir()
        self.variables = {}
        if is_fake:
            self.variables = fake_nvml.Machine(folder / "nvml", fake_nvml.gpu("a")).variables
            paths = [str(fake_cuda.FOLDER), str(fake_cuda.RUNTIMES), self.variables["PYTHONPATH"]]
            self.variables |= {"PYTHONPATH": os.pathsep.join(paths), "FAKE_CUDA_JOURNAL": str(folder / "journal")}
            (folder / "journal").touch()

    def require(self, *libraries):
        if self.is_fake:
            return
        lacking = [library for library in libraries if not is_installed(library)]
        if lacking or not has_gpu():
            reason = f"needs {' and '.join(lacking)}, built for CUDA" if has_gpu() else "needs an NVIDIA GPU"
            is_required = set(libraries) <= set(os.environ.get(REQUIRED_VARIABLE, "").split())
            (pytest.fail if is_required else pytest.skip)(reason)

    def serve(self, *flags, **variables):
        return serving(
            "serve", self.repository, "--exit-on-error=false", "--log-verbose=1", *flags, **self.variables | variables
        )

    def python(self, *arguments):
        """Run a script that uses the GPU, which the process of the tests itself never does."""
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=os.environ | self.variables, stdout=subprocess.PIPE, check=True).stdout

    def build_plans(self):
        self.python("-P", Path(__file__).with_name("build_plans.py"), self.repository)

    def events(self, beginning=""):
        """What the pretended GPU has done so far."""
        return [line for line in (self.folder / "journal").read_text().splitlines() if line.startswith(beginning)]


def onnx_model(nodes, inputs, outputs, weights=()):
    """A node is (operator, inputs, output) and perhaps attributes. A tensor is its shape, or its type and shape."""

    def declared(tensors):
        typed = {name: t if isinstance(t, tuple) else (TensorProto.FLOAT, t) for name, t in tensors.items()}
        return [helper.make_tensor_value_info(name, *each) for name, each in typed.items()]

    made = [helper.make_node(kind, takes, [gives], **dict(*more)) for kind, takes, gives, *more in nodes]
    graph = helper.make_graph(made, "graph", declared(inputs), declared(outputs), weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


def ran_batches(server, model, requests):
    """How many batches it took, once so many requests have been counted."""
    eventually(lambda: server.statistics(model)["inference_count"] >= requests)
    return server.statistics(model)["execution_count"]


def logged(server, words, count):
    """Whether the verbose log comes to have the words so many times. An instance's lines may trail its answers."""
    eventually(lambda: server.log.count(words) >= count)
    return server.log.count(words) == count


def reason_of(server, model):
    return next(row.get("reason", "") for row in server.post("/v2/repository/index").json if row["name"] == model)


def add_plan(repository, name, config, model, *profiles):
    """It stays an ONNX file until `Rig.build_plans`."""
    return add_model(repository, name, config, {"model.onnx": model, "profiles.json": json.dumps(profiles)})

"""Decides which backends to try on which devices, and tries each in a process of its own."""

import importlib.util
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from inferbus.config.as_json import config_to_json
from inferbus.config.rules import fill_defaults
from inferbus.protocol.protos import model_config_pb2
from inferbus.system.errors import SetupError
from inferbus_workers.backends.catalog import fill_backend, missing_runtime
from inferbus_workers.devices.inventory import VISIBLE
from inferbus_workers.devices.nvml import Gpu
from inferbus_workers.environments.variables import variables_for
from inferbus_workers.tools.doctor import sample_model
from inferbus_workers.tools.doctor.packages import Package, major_of
from inferbus_workers.tools.subprocess_call import call_apart
from inferbus_workers.tools.trial import lone_spec

NAMES = ("python", "onnxruntime", "pytorch", "tensorrt", "tensorflow", "openvino")
TOLERANCE = 0.005  # GPUs multiply in TF32, which keeps 10 bits
PATIENCE_S = 300
_LAST_LINES = 8


class Case(NamedTuple):
    backend: str
    device: str
    gpu: Gpu | None = None
    accelerator: str = ""


class Outcome(NamedTuple):
    backend: str
    device: str
    result: Literal["ok", "failed"]
    error: float | None
    problem: str = ""


def cases(backends: Sequence[str], packages: Mapping[str, Package], gpus: Sequence[Gpu]) -> Iterator[Case]:
    has_cuda = {
        "python": importlib.util.find_spec("cupy") is not None,
        "onnxruntime": "onnxruntime-gpu" in packages,
        "pytorch": "torch" in packages and packages["torch"].cuda is not None,
        "tensorrt": True,
    }
    for backend in backends:
        if missing_runtime(backend):
            continue
        if backend != "tensorrt":
            yield Case(backend, "CPU")
        for index, gpu in enumerate(gpus if has_cuda.get(backend) else ()):
            yield Case(backend, f"GPU {index}", gpu)
            if backend == "onnxruntime" and major_of(packages, r"tensorrt(-cu\d+)?") == 10:
                yield Case(backend, f"GPU {index}, with TensorRT", gpu, "tensorrt")


def attempt(case: Case) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="inferbus-doctor-") as scratch, tempfile.TemporaryFile() as output:
        (folder := Path(scratch, "1")).mkdir()
        config = model_config_pb2.ModelConfig(name="sample", backend=case.backend, max_batch_size=4)
        config.input.add(name=sample_model.INPUT, data_type="TYPE_FP32", dims=sample_model.DIMS)
        config.output.add(name=sample_model.OUTPUT, data_type="TYPE_FP32", dims=[sample_model.CLASSES])
        config.default_model_filename = "model.onnx" if case.backend == "openvino" else ""
        if case.accelerator:
            config.optimization.execution_accelerators.gpu_execution_accelerator.add(name=case.accelerator)
        fill_backend(config, folder)
        fill_defaults(config)
        file = folder / config.default_model_filename
        spec = lone_spec(config_to_json(config), folder.parent, 1, file, None if case.gpu is None else 0)
        variables = variables_for(spec) | {VISIBLE: case.gpu.uuid if case.gpu else ""}
        try:
            error = call_apart(f"{__package__}.child:relative_error", spec, variables, output, PATIENCE_S)
        except SetupError as failure:
            output.seek(0)
            printed = output.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
            return Outcome(case.backend, case.device, "failed", None, "\n".join([str(failure), *printed]))
    if error <= TOLERANCE:
        return Outcome(case.backend, case.device, "ok", error)
    return Outcome(case.backend, case.device, "failed", error, f"its answer is {error:.1%} from that of the CPU")

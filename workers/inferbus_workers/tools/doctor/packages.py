"""The installed runtimes, and the ways in which their wheels clash. This reads files, and imports none of them."""

import contextlib
import importlib.metadata
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from inferbus.system.errors import install_command

_SHOWN = re.compile(
    r"onnx|onnxruntime.*|torch|tensorflow(-cpu|-gpu)?|openvino|cupy(-.+)?|tensorrt(-.+)?|nvidia-ml-py3?|pynvml"
    r"|nvidia-cudnn-cu\d+|numpy|protobuf|tritonclient|nats-py|redis"
)
# Two wheels that match one pattern write to the same folder, so that the later one spoils the other.
_RIVALS = (
    r"onnxruntime(-gpu|-openvino|-directml|-rocm|-migraphx|-training)?",
    r"cupy(-cuda\d+x?)?",
    r"tensorrt-cu\d+",
    r"tensorflow(-cpu|-gpu)?",
    r"nvidia-cudnn-cu\d+",
    r"nvidia-ml-py3?",
)
_BUILD_FILES = {"torch": "torch/version.py", "onnxruntime-gpu": "onnxruntime/capi/build_and_package_info.py"}
_CUDA_IN_FILE = re.compile(r"^cuda(?:_version)?\b[^=\n]*= *['\"](\d+)\.", re.MULTILINE)
_CUDA_IN_NAME = re.compile(r"(?:cupy-cuda|tensorrt-cu)(\d\d)x?")
_LEAST_DRIVERS = {12: 525, 13: 580}


class Package(NamedTuple):
    version: str
    cuda: int | None = None  # the major version that it was built for


class Finding(NamedTuple):
    severity: Literal["error", "warning"]
    message: str
    fix: str


def installed() -> dict[str, Package]:
    packages: dict[str, Package] = {}
    for wheel in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", wheel.metadata["Name"] or "").lower() if wheel.read_text("METADATA") else ""
        if _SHOWN.fullmatch(name):
            packages.setdefault(name, Package(wheel.version, _cuda_of(name, wheel)))
    return dict(sorted(packages.items()))


def major_of(packages: Mapping[str, Package], pattern: str) -> int | None:
    versions = (package.version for name, package in packages.items() if re.fullmatch(pattern, name))
    return next((int(found[0]) for version in versions if (found := re.match(r"\d+", version))), None)


def clashes(packages: Mapping[str, Package]) -> Iterator[Finding]:
    for pattern in _RIVALS:
        if len(rivals := [name for name in packages if re.fullmatch(pattern, name)]) > 1:
            remove = shlex.join([sys.executable, "-m", "pip", "uninstall", "-y", *rivals])
            message = f"{' and '.join(rivals)} are both installed, and overwrite each other's files"
            yield Finding("error", message, f"run `{remove}`, then install the one that you want")
    if len({package.cuda for package in packages.values()} - {None}) > 1:
        builds = ", ".join(f"{name} for {package.cuda}" for name, package in packages.items() if package.cuda)
        fix = "install either the gpu extra (CUDA 13) or gpu-cu12, in a fresh environment"
        yield Finding("warning", f"the wheels are built for different versions of CUDA: {builds}", fix)
    tensorrt = major_of(packages, r"tensorrt(-cu\d+)?")
    if "onnxruntime-gpu" in packages and (tensorrt or 0) > 10:
        message = f"ONNX Runtime's TensorRT provider cannot use TensorRT {tensorrt}; plans and the CUDA provider can"
        yield Finding("warning", message, "if a config names the tensorrt accelerator, install TensorRT 10")
    if ("onnxruntime-gpu" in packages or tensorrt) and not major_of(packages, r"cupy(-.+)?"):
        yield Finding("error", "ONNX and TensorRT models need CuPy on a GPU", f"run: {install_command('cuda')}")


def unfit_for_gpus(packages: Mapping[str, Package], driver_cuda: int | None) -> Iterator[Finding]:
    """For a machine that has a GPU, whose driver runs CUDA up to the major version `driver_cuda`."""
    for name, package in packages.items():
        if package.cuda and driver_cuda and package.cuda > driver_cuda:
            least = f"{_LEAST_DRIVERS[package.cuda]} or later" if package.cuda in _LEAST_DRIVERS else "a later one"
            message = f"{name} is built for CUDA {package.cuda}, and the driver runs only CUDA {driver_cuda}"
            yield Finding("error", message, f"update the driver to {least}, or install the gpu-cu12 extra")
    if "onnxruntime" in packages and "onnxruntime-gpu" not in packages:
        fix = f"uninstall onnxruntime, then run: {install_command('onnx-gpu')}"
        yield Finding("warning", "this onnxruntime has no CUDA, so ONNX models cannot use the GPU", fix)
    if "torch" in packages and not packages["torch"].cuda:
        fix = f"uninstall torch, then run: {install_command('torch')}"
        yield Finding("warning", "this torch has no CUDA, so PyTorch models cannot use the GPU", fix)


def _cuda_of(name: str, wheel: importlib.metadata.Distribution) -> int | None:
    found = _CUDA_IN_NAME.fullmatch(name)
    if name in _BUILD_FILES:
        with contextlib.suppress(OSError):
            found = _CUDA_IN_FILE.search(Path(str(wheel.locate_file(_BUILD_FILES[name]))).read_text(errors="replace"))
    return int(found[1]) if found else None

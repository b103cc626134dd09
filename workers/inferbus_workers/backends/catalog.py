"""Which backends there are, and which one a model needs. This imports no runtime until one is created."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

from inferbus.errors import LoadError, quoted
from inferbus.extras import install_command
from inferbus_workers.backends.base import Backend, ModelSpec
from inferbus_workers.files import find_file


class BackendInfo(NamedTuple):
    factory: str  # module:class
    files: dict[str, str]  # each default file name, and the platform that it means
    threaded: bool  # the runtime frees the GIL, so instances can be threads that share weights
    runtime: str = ""
    extra: str = ""


BACKENDS = {
    "onnxruntime": BackendInfo("onnx:OnnxBackend", {"model.onnx": "onnxruntime_onnx"}, True, "onnxruntime", "onnx"),
    "pytorch": BackendInfo(
        "pytorch:TorchBackend", {"model.pt": "pytorch_libtorch", "model.pt2": "torch_aoti"}, True, "torch", "torch"
    ),
    "python": BackendInfo("python:PythonBackend", {"model.py": ""}, False),
}


def fill_backend(config: Any, version_folder: Path) -> None:
    """Work out whichever of backend, platform and file name a `ModelConfig` leaves out."""
    if config.platform == "ensemble" or config.HasField("ensemble_scheduling"):
        if config.backend not in ("", "ensemble") or config.platform not in ("", "ensemble"):
            raise LoadError('a model with ensemble_scheduling takes platform: "ensemble", and no backend')
        config.platform = "ensemble"
        return
    config.backend = config.backend or _guess_backend(config, version_folder)
    if config.backend not in BACKENDS:
        raise LoadError(f"backend {quoted(config.backend)} is not available; there are {', '.join(BACKENDS)}")
    files = BACKENDS[config.backend].files
    if not config.default_model_filename:
        fitting_first = sorted(files, key=lambda name: files[name] != config.platform)
        present = (name for name in fitting_first if find_file(version_folder, name))
        config.default_model_filename = next(present, fitting_first[0])
    suffix = Path(config.default_model_filename).suffix
    config.platform = config.platform or files.get(f"model{suffix}", next(iter(files.values())))


def model_file(config: Any, version_folder: Path) -> Path:
    if path := find_file(version_folder, config.default_model_filename):
        return path
    raise LoadError(
        f"{version_folder / config.default_model_filename} is missing; that folder holds {_listing(version_folder)}. "
        "Rename the model's file, or name it in default_model_filename"
    )


def create_backend(spec: ModelSpec) -> Backend:
    name = spec.config["backend"]
    info = BACKENDS[name]
    if info.runtime and importlib.util.find_spec(info.runtime) is None:
        raise LoadError(f"the {name} backend needs the {info.extra!r} extra; run: {install_command(info.extra)}")
    module, factory = info.factory.split(":")
    backend: Backend = getattr(importlib.import_module(f"{__package__}.{module}"), factory)(spec)
    return backend


def _guess_backend(config: Any, version_folder: Path) -> str:
    named_suffix = Path(config.default_model_filename).suffix.lower()
    for backend, info in BACKENDS.items():
        for filename, platform in info.files.items():
            if config.platform:
                if config.platform in (platform, backend):
                    return backend
            elif filename == f"model{named_suffix}" if named_suffix else find_file(version_folder, filename):
                return backend
    if config.platform:
        raise LoadError(f"platform {quoted(config.platform)} is not available; the backends are {', '.join(BACKENDS)}")
    expected = ", ".join(filename for info in BACKENDS.values() for filename in info.files)
    raise LoadError(
        f"no backend is named, and {version_folder} holds {_listing(version_folder)}; expected one of {expected}"
    )


def _listing(folder: Path) -> str:
    return quoted(sorted(entry.name for entry in folder.iterdir()))

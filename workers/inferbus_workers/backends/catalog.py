"""Which backends there are, and which one a model needs. This imports no runtime until one is created.

A new built-in backend is a sub-package with a class that implements `base.Backend`, and an entry in `_BUILT_IN`.
It also needs an extra and a forbidden import in pyproject.toml, a trial in `tools.doctor`, and to leave `_MISSING`.
One that cannot use a GPU is named in `devices.groups`.
"""

import importlib
import importlib.util
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from inferbus.system.errors import LoadError, install_command, quoted
from inferbus_workers.backends import plugins
from inferbus_workers.backends.base import Backend, ModelSpec
from inferbus_workers.backends.files import find_file


class UnknownBackendError(LoadError):
    """A model needs a backend that is neither built in nor installed as a plug-in."""


class BackendInfo(NamedTuple):
    factory: str  # module:class, for a backend that is built in
    files: dict[str, str]  # each default file name, and the platform that it means
    threaded: bool  # the runtime frees the GIL, so instances can be threads that share weights
    runtime: str = ""  # the module that must be installed
    extra: str = ""  # of this package, which installs it
    uses_gpu: bool = False  # it moves its batches to a GPU itself


# Python is last, since a model.py may only be the script that made the file beside it.
_BUILT_IN = {
    "onnxruntime": BackendInfo(
        "onnx.backend:OnnxBackend", {"model.onnx": "onnxruntime_onnx"}, True, "onnxruntime", "onnx", uses_gpu=True
    ),
    "pytorch": BackendInfo(
        "pytorch.backend:TorchBackend",
        {"model.pt": "pytorch_libtorch", "model.pt2": "torch_aoti"},
        True,
        "torch",
        "torch",
        uses_gpu=True,
    ),
    "tensorrt": BackendInfo(
        "tensorrt.backend:TensorRtBackend", {"model.plan": "tensorrt_plan"}, True, "tensorrt", "tensorrt", uses_gpu=True
    ),
    "tensorflow": BackendInfo(
        "tensorflow.backend:TensorFlowBackend",
        {"model.savedmodel": "tensorflow_savedmodel", "model.graphdef": "tensorflow_graphdef"},
        True,
        "tensorflow",
        "tensorflow",
    ),
    "openvino": BackendInfo("openvino.backend:OpenVinoBackend", {"model.xml": ""}, True, "openvino", "openvino"),
    "python": BackendInfo("python:PythonBackend", {"model.py": ""}, False),
}
GPU_BACKENDS = tuple(name for name, info in _BUILT_IN.items() if info.uses_gpu)
_PLATFORMS = {platform: name for name, info in _BUILT_IN.items() for platform in info.files.values() if platform}
_NICKNAMES = {
    "onnx": "onnxruntime",
    "ort": "onnxruntime",
    "torch": "pytorch",
    "libtorch": "pytorch",
    "torchscript": "pytorch",
    "tf": "tensorflow",
    "trt": "tensorrt",
    "trtllm": "tensorrtllm",
}


class _Missing(NamedTuple):
    """One of Triton's backends that is not built in, and what the owner of such a model can do."""

    way_forward: str
    files: tuple[str, ...] = ()  # those that give the backend away when a config names none


_AS_ONNX = 'serve that with backend: "onnxruntime"'
_IN_PYTHON = 'in a Python model (backend: "python")'

_ANY_OTHER = (
    f"export the model to ONNX, wrap it {_IN_PYTHON}, or write or install a plug-in (entry point group {plugins.GROUP})"
)

_MISSING = {
    "fil": _Missing(
        f"convert the forest to ONNX with onnxmltools or skl2onnx and {_AS_ONNX}, "
        f"or load it with XGBoost, LightGBM or Treelite {_IN_PYTHON}",
        ("xgboost.json", "xgboost.ubj", "xgboost.model", "checkpoint.tl"),
    ),
    "dali": _Missing(
        f"run the pipeline with nvidia.dali, or redo its steps with NumPy or Pillow, {_IN_PYTHON}", ("model.dali",)
    ),
    "vllm": _Missing(f"run vLLM's own server, or call the vllm package {_IN_PYTHON}"),
    "tensorrtllm": _Missing(f"run the engine with trtllm-serve, or load the original checkpoint {_IN_PYTHON}"),
    "fastertransformer": _Missing(f"export the original checkpoint to ONNX and {_AS_ONNX}, or load it {_IN_PYTHON}"),
    "hugectr": _Missing(f"convert the model with hugectr2onnx, and {_AS_ONNX}"),
}


class _Backends(Mapping[str, BackendInfo]):
    """Those built in, then the plug-ins. A plug-in is read only when asked for, so a broken one fails alone."""

    def __getitem__(self, name: str) -> BackendInfo:
        if name in _BUILT_IN:
            return _BUILT_IN[name]
        manifest = plugins.read_manifest(name)
        return BackendInfo("", {manifest.file: ""}, manifest.threaded)

    def __contains__(self, name: object) -> bool:
        return name in _BUILT_IN or name in plugins.names()

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*_BUILT_IN, *plugins.names()]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


BACKENDS: Mapping[str, BackendInfo] = _Backends()


def fill_backend(config: Any, version_folder: Path) -> None:
    """Work out whichever of backend, platform and file name a `ModelConfig` leaves out, and spell them our way."""
    written = {_plain(config.backend), _plain(config.platform)} - {""}
    if "ensemble" in written or config.HasField("ensemble_scheduling"):
        if written - {"ensemble"}:
            raise LoadError('a model with ensemble_scheduling takes platform: "ensemble", and no backend')
        config.platform = "ensemble"
        return
    platform = _match(config.platform or config.backend, _PLATFORMS)
    config.backend = _choose_backend(config, version_folder)
    if platform and _PLATFORMS[platform] == config.backend:
        config.platform = platform
    elif _match(config.platform, [config.backend, *(k for k, v in _NICKNAMES.items() if v == config.backend)]):
        config.platform = ""  # it only named the backend
    files = BACKENDS[config.backend].files
    if not config.default_model_filename:
        fitting_first = sorted(files, key=lambda name: files[name] != config.platform)
        present = (name for name in fitting_first if find_file(version_folder, name))
        config.default_model_filename = next(present, fitting_first[0])
    suffix = Path(config.default_model_filename).suffix
    config.platform = config.platform or files.get(f"model{suffix}", next(iter(files.values())))


def model_file(config: Any, version_folder: Path) -> Path:
    """Where there are cc_model_filenames, the backend chooses among them, and any of them will do here."""
    for name in (config.default_model_filename, *sorted(config.cc_model_filenames.values())):
        if path := find_file(version_folder, name):
            return path
    raise LoadError(
        f"{version_folder / config.default_model_filename} is missing; that folder holds {_listing(version_folder)}. "
        "Rename the model's file, or name it in default_model_filename"
    )


def missing_runtime(name: str) -> str:
    """What this host must install to run a backend, if anything."""
    info = _BUILT_IN.get(name)
    if info and info.runtime and importlib.util.find_spec(info.runtime) is None:
        return f"the {name} backend needs the {info.extra!r} extra; run: {install_command(info.extra)}"
    return ""


def create_backend(spec: ModelSpec) -> Backend:
    name = _backend_named(spec.config["backend"], "backend")
    if (info := _BUILT_IN.get(name)) is None:
        return plugins.create(name, spec)
    if name == "tensorrt" and spec.gpu is None:
        raise LoadError(
            "a TensorRT plan runs only on a GPU; ask for KIND_GPU, or serve the ONNX file that it came from"
        )
    if missing := missing_runtime(name):
        raise LoadError(missing)
    module, factory = info.factory.split(":")
    backend: Backend = getattr(importlib.import_module(f"{__package__}.{module}"), factory)(spec)
    return backend


def _choose_backend(config: Any, version_folder: Path) -> str:
    if config.backend:
        return _backend_named(config.backend, "backend")
    if config.platform:
        return _backend_named(config.platform, "platform")
    named = config.default_model_filename.lower()
    known = [(name, file) for table in (_BUILT_IN, _MISSING) for name, entry in table.items() for file in entry.files]
    for name, file in known:
        if file in (named, f"model{Path(named).suffix}") if Path(named).suffix else find_file(version_folder, file):
            if name in BACKENDS:
                return name
            raise _unknown(f"{quoted(config.default_model_filename or file)} needs the {name} backend, which", name)
    expected = ", ".join(file for info in _BUILT_IN.values() for file in info.files)
    raise LoadError(
        f"no backend is named, and {version_folder} holds {_listing(version_folder)}; expected one of {expected}"
    )


def _backend_named(written: str, field: str) -> str:
    if written in BACKENDS:
        return written
    meanings = _NICKNAMES | _PLATFORMS | {name: name for name in (*_MISSING, *BACKENDS)}
    what = f"{field} {quoted(written)}"
    if spelling := _match(written, meanings):
        if meanings[spelling] in BACKENDS:
            return meanings[spelling]
        raise _unknown(what, meanings[spelling])
    import difflib

    if not (close := difflib.get_close_matches(written.lower(), meanings, n=1, cutoff=0.8)):
        raise _unknown(what, written)
    if (name := meanings[close[0]]) not in BACKENDS:
        raise _unknown(f"{what} looks like {name}, which", name)
    fix = f'platform: "{close[0]}"' if close[0] in _PLATFORMS else f'backend: "{name}"'
    raise UnknownBackendError(f"{what} is not available; did you mean {fix}?")


def _unknown(what: str, name: str) -> UnknownBackendError:
    way_forward = _MISSING[name].way_forward if name in _MISSING else _ANY_OTHER
    return UnknownBackendError(f"{what} is not available; {way_forward}. The backends are {', '.join(BACKENDS)}")


def _match(written: str, spellings: Iterable[str]) -> str | None:
    return next((spelling for spelling in spellings if _plain(spelling) == _plain(written)), None)


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _listing(folder: Path) -> str:
    return quoted(sorted(entry.name for entry in folder.iterdir()))

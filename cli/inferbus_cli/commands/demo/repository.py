"""Builds the demo's model repository, from Hugging Face or from the bundled toy."""

import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

from inferbus.system.errors import SetupError, install_command
from inferbus_workers.environments.cache import cache_home

MODEL = "embed"
HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_DOWNLOADS = {"tokenizer.json": "tokenizer/1/tokenizer.json", "onnx/model.onnx": "encoder/1/model.onnx"}
_PATIENCE_S = 30
_SOURCES = Path(__file__).with_name("models")
_EXTRAS = {"onnxruntime": "onnx", "tokenizers": "demo", "huggingface_hub": "demo"}


class OfflineError(Exception):
    """The pretrained model cannot be had just now."""


def build_pretrained() -> Path:
    for module, extra in _EXTRAS.items():
        if importlib.util.find_spec(module) is None:
            raise SetupError(f"the demo needs the {extra!r} extra; run: {install_command(extra)}")
    downloaded = {place: _download(name) for name, place in _DOWNLOADS.items()}
    return _build("minilm", {name: name for name in (MODEL, "tokenizer", "encoder", "pooling")}, downloaded)


def build_toy() -> Path:
    return _build("toy", {MODEL: "toy"}, {})


def _download(name: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    try:
        if not isinstance(hub.try_to_load_from_cache(HUB_MODEL, name, revision=_REVISION), str):
            # Asked once: a download would keep trying for half a minute before it gave up.
            hub.get_hf_file_metadata(hub.hf_hub_url(HUB_MODEL, name, revision=_REVISION), timeout=_PATIENCE_S)
            print(f"Downloading {name} of {HUB_MODEL}.", flush=True)
        return Path(hub.hf_hub_download(HUB_MODEL, name, revision=_REVISION))
    except Exception as error:  # the library passes on the errors of whichever HTTP client it has
        cause = error.__cause__ or error
        raise OfflineError(f"{type(cause).__name__}: {cause}".splitlines()[0]) from None


def _build(name: str, models: dict[str, str], downloaded: dict[str, Path]) -> Path:
    repository = _demo_folder() / name
    for model, source in models.items():
        (repository / model / "1").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_SOURCES / f"{source}.pbtxt", repository / model / "config.pbtxt")
        if (code := _SOURCES / f"{source}.py").exists():
            shutil.copyfile(code, repository / model / "1" / "model.py")
    for place, path in downloaded.items():
        shutil.copyfile(path, repository / place)  # not linked, so that the folder can be mounted or moved
    return repository


def _demo_folder() -> Path:
    folder = cache_home() / "demo"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="inferbus-demo-"))
    return folder

"""A Triton model repository on disk: its models, their versions, and their configuration files."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from inferbus.config.rules import fill_defaults, is_ensemble
from inferbus.config.text import read_config, read_labels
from inferbus.errors import LoadError, SetupError, quoted
from inferbus.protos import Message, model_config_pb2
from inferbus_workers.backends.catalog import fill_backend
from inferbus_workers.files import find_file

CONFIG_FILE = "config.pbtxt"

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_STRAY_FOLDERS = {"__pycache__", "__MACOSX", "lost+found"}


@dataclass(frozen=True)
class ModelSource:
    """A model as its folder describes it, before a backend has completed the configuration."""

    folder: Path
    config_path: Path  # which need not exist
    config: Message
    versions: list[int]  # those that the version policy picks

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name the configuration file in the errors of a block."""
        try:
            yield
        except LoadError as error:
            raise LoadError(f"{self.config_path}: {error}") from None


def find_models(repositories: Sequence[Path]) -> dict[str, Path]:
    models: dict[str, Path] = {}
    for repository in repositories:
        try:
            folders = _subfolders(repository)
        except OSError as error:
            raise SetupError(f"cannot read the model repository {repository}: {error.strerror}") from None
        if find_file(repository, CONFIG_FILE) and any(_VERSION.fullmatch(folder.name) for folder in folders):
            raise SetupError(f"{repository} is one model; give --model-repository the folder that holds it")
        for folder in folders:
            name = os.fsencode(folder.name).decode(errors="replace")
            if name in models:
                raise SetupError(f"model {quoted(name)} is in both {models[name].parent} and {repository}; keep one")
            models[name] = folder.absolute()
    return models


def read_model(name: str, folder: Path) -> ModelSource:
    try:
        on_disk = sorted(int(entry.name) for entry in _subfolders(folder) if _VERSION.fullmatch(entry.name))
    except OSError as error:
        raise LoadError(f"{folder}: {error.strerror}") from None
    places = [folder, *(folder / str(version) for version in reversed(on_disk))]
    found = next(filter(None, (find_file(place, CONFIG_FILE) for place in places)), None)
    config = read_config(found) if found else model_config_pb2.ModelConfig()
    config_path = found or folder / CONFIG_FILE
    try:
        if config.name not in ("", name):
            raise LoadError(f"name is {quoted(config.name)}; expected the folder's name, {quoted(name)}")
        config.name = name
        versions = _pick_versions(config, on_disk or ([1] if is_ensemble(config) else []))
        fill_backend(config, folder / str(versions[-1]))
        fill_defaults(config)
    except LoadError as error:
        raise LoadError(f"{found or folder}: {error}") from None
    return ModelSource(folder, config_path, config, versions)


def labels_of(source: ModelSource, config: Message) -> dict[str, list[str]]:
    return {
        output.name: read_labels(find_file(source.folder, filename) or source.folder / filename)
        for output in config.output
        if (filename := output.label_filename)
    }


def _pick_versions(config: Message, on_disk: list[int]) -> list[int]:
    if not on_disk:
        raise LoadError("the model has no version folder; put its file in a folder named 1")
    policy = config.version_policy
    match policy.WhichOneof("policy_choice"):
        case "all":
            picked = on_disk
        case "specific":
            picked = [version for version in on_disk if version in policy.specific.versions]
        case "latest":
            picked = on_disk[::-1][: policy.latest.num_versions][::-1]
        case _:
            picked = on_disk[-1:]
    if not picked:
        raise LoadError(f"version_policy picks none of the versions on disk, {on_disk}")
    return picked


def _subfolders(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if entry.is_dir() and not entry.name.startswith(".") and entry.name not in _STRAY_FOLDERS
    )

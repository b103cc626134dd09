"""A Triton model repository on disk: its models, their versions, and their configuration files."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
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
    """One version of a model as its folder describes it, before a backend has completed the configuration."""

    folder: Path
    version: int
    config_path: Path  # which need not exist
    config: Message

    def blamed(self) -> AbstractContextManager[None]:
        """Name the configuration file in the errors of a block."""
        return _blaming(self.config_path)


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


def read_model(name: str, folder: Path, override: Message | None = None, config_name: str = "") -> list[ModelSource]:
    """Give the versions that the version policy picks, lowest first."""
    try:
        on_disk = sorted(int(entry.name) for entry in _subfolders(folder) if _VERSION.fullmatch(entry.name))
    except OSError as error:
        raise LoadError(f"{folder}: {error.strerror}") from None
    shared = (config_name and find_file(folder / "configs", f"{config_name}.pbtxt")) or find_file(folder, CONFIG_FILE)
    own = {number: path for number in on_disk if (path := find_file(folder / str(number), CONFIG_FILE))}
    newest = shared or (own[max(own)] if own else None)

    def read(path: Path | None) -> Message:
        if override is not None:
            return copy.deepcopy(override)
        return read_config(path) if path else model_config_pb2.ModelConfig()

    governing = read(newest)
    with _blaming(newest or folder):
        versions = _pick_versions(governing, on_disk or ([1] if is_ensemble(governing) else []))
    sources = []
    for number in versions:
        path = own.get(number, newest)
        config = read(path)
        with _blaming(path or folder):
            if config.name not in ("", name):
                raise LoadError(f"name is {quoted(config.name)}; expected the folder's name, {quoted(name)}")
            config.name = name
            fill_backend(config, folder / str(number))
            fill_defaults(config)
        sources.append(ModelSource(folder, number, path or folder / CONFIG_FILE, config))
    return sources


def files_of(folder: Path, version: int | None = None) -> list[Path]:
    """A model's files. With `version`, the other versions' are left out."""
    found: list[Path] = []
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        others = version is not None and parent == str(folder)
        folders[:] = [
            name
            for name in sorted(folders)
            if not _is_stray(name) and not (others and _VERSION.fullmatch(name) and int(name) != version)
        ]
        if (real := os.path.realpath(parent)) in visited:  # a link back up
            folders.clear()
            continue
        visited.add(real)
        found += [Path(parent, name) for name in sorted(files) if not _is_stray(name)]
    return found


def stamp_of(folder: Path, version: int | None = None) -> int:
    """A number that changes when a model's files do."""
    stamps: list[object] = [] if version is not None else [tuple(sorted(folder.glob("[0-9]*")))]
    for path in files_of(folder, version):
        with suppress(OSError):
            status = path.stat()
            stamps.append((path, status.st_size, status.st_mtime_ns, status.st_ino))
    return hash(tuple(stamps))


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


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"{path}: {error}") from None


def _subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not _is_stray(entry.name))


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in _STRAY_FOLDERS

"""A Triton model repository on disk: its models, their versions, and their configuration files."""

import copy
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from inferbus.config.problems import ConfigError, Problem, describe, raise_any
from inferbus.config.rules import fill_defaults, is_ensemble
from inferbus.config.text import examine_config, parse_config, read_labels, read_text
from inferbus.protocol.protos import Message
from inferbus.system.errors import LoadError, SetupError, quoted
from inferbus_workers.backends.catalog import fill_backend
from inferbus_workers.backends.files import find_file
from inferbus_workers.repository.written_files import OWN_PREFIX, FileStamp, file_stamp, written_by_model

CONFIG_FILE = "config.pbtxt"
IN_PLACE = "inferbus.in_place"

Pick = Callable[[Message, list[int]], list[int]]  # given the config, and the versions on disk

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_STRAY_FOLDERS = {"__pycache__", "__MACOSX", "lost+found"}
# What version control, editors, file systems and download tools leave in a folder. Other hidden files are the model's.
_TOOLS_FILE = re.compile(
    r"\.(git.*|hg.*|svn|idea|vscode|venv|ipynb_checkpoints|(mypy|pytest|ruff)_cache|DS_Store|locks|nfs[0-9a-f]+)"
    r"|\.([._#].*|.*\.sw[a-px]|.*~|.*\.lock|fuse_hidden.*)",
    re.DOTALL,
)
_HUB_RECORDS = "/.cache/huggingface/download"  # the times of `hf download`, which differ between like copies


@dataclass(frozen=True)
class ModelSource:
    """One version of a model as its folder describes it, before a backend has completed the configuration."""

    folder: Path
    version: int
    config_path: Path  # which need not exist
    config: Message
    config_text: str = ""  # as it was read; empty where no file gave the config
    written_groups: Sequence[Message] = ()  # its instance_group before the defaults, which are those of a CPU

    def blamed(self) -> AbstractContextManager[None]:
        """Name the configuration file in the errors of a block, and the line where a rule points to one."""
        return _blaming(self.config_path, self.config_text)


@dataclass(frozen=True)
class Layout:
    """Where a model's folder keeps its versions and configuration files."""

    versions: list[int]
    governing: Path | None  # has the version policy, and serves the versions that lack a file of their own
    own: dict[int, Path]

    def config_of(self, version: int) -> Path | None:
        return self.own.get(version, self.governing)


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


def layout_of(folder: Path, config_name: str = "") -> Layout:
    try:
        on_disk = sorted(int(entry.name) for entry in _subfolders(folder) if _VERSION.fullmatch(entry.name))
    except OSError as error:
        raise LoadError(f"{folder}: {error.strerror}") from None
    shared = (config_name and find_file(folder / "configs", f"{config_name}.pbtxt")) or find_file(folder, CONFIG_FILE)
    own = {number: path for number in on_disk if (path := find_file(folder / str(number), CONFIG_FILE))}
    return Layout(on_disk, shared or (own[max(own)] if own else None), own)


def read_model(
    name: str, folder: Path, override: Message | None = None, config_name: str = "", pick: Pick | None = None
) -> list[ModelSource]:
    """Give the versions that the version policy picks, or `pick` does, lowest first."""
    layout = layout_of(folder, config_name)

    def read(path: Path | None) -> tuple[str, Message]:
        if override is not None:
            return "", copy.deepcopy(override)
        text = read_text(path) if path else ""
        return text, parse_config(text, str(path))

    text, governing = read(layout.governing)
    with _blaming(layout.governing or folder, text):
        versions = (pick or pick_versions)(governing, layout.versions)
    sources = []
    for number in versions:
        path = layout.config_of(number)
        text, config = read(path)
        with _blaming(path or folder, text):
            raise_any(name_problems(config, name))
            config.name = name
            fill_backend(config, folder / str(number))
            groups = [copy.deepcopy(group) for group in config.instance_group]
            fill_defaults(config)
        sources.append(ModelSource(folder, number, path or folder / CONFIG_FILE, config, text, groups))
    return sources


def is_version(name: str) -> bool:
    return _VERSION.fullmatch(name) is not None


def name_problems(config: Message, name: str) -> Iterator[Problem]:
    if config.name not in ("", name):
        yield Problem(f"name is {quoted(config.name)}", f"write the folder's name, {quoted(name)}", ("name",))


def files_of(folder: Path, version: int | None = None) -> list[Path]:
    """A model's files. With `version`, the other versions' are left out."""
    found: list[Path] = []
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        others = version is not None and parent == str(folder)
        folders[:] = [
            name
            for name in sorted(folders)
            if _is_models(parent, name) and not (others and _VERSION.fullmatch(name) and int(name) != version)
        ]
        if (real := os.path.realpath(parent)) in visited:  # a link back up
            folders.clear()
            continue
        visited.add(real)
        found += [Path(parent, name) for name in sorted(files) if _is_models(parent, name)]
    return found


def is_hidden(path: Path, folder: Path) -> bool:
    return any(name.startswith(".") for name in path.relative_to(folder).parts)


def stamp_of(folder: Path, version: int | None = None) -> int:
    """A number that changes when a model's files do, unless the model wrote them itself."""
    stamps: list[object] = [] if version is not None else [tuple(sorted(folder.glob("[0-9]*")))]
    found: dict[Path, FileStamp | None] = {}
    files = files_of(folder, version)
    if version is None and _may_run_in_place(files):  # nothing lists its writes, and each would be polled as a change
        files = [path for path in files if not is_hidden(path, folder)]
    for path in files:
        with suppress(OSError):
            found[path] = file_stamp(path.stat())
    found |= {folder / path: each.replaced for path, each in written_by_model(folder).items() if folder / path in found}
    stamps += [(path, *stamp) for path, stamp in found.items() if stamp]
    return int.from_bytes(hashlib.sha256(ascii(stamps).encode()).digest()[:6])  # the same in every process


def last_change(folder: Path, version: int) -> float:
    """By the time that `cp -p` and `mv` cannot keep. A folder's tells of files and versions that have come or gone."""
    files, latest = files_of(folder, version), 0.0
    for path in {folder, *files, *(path.parent for path in files)}:
        with suppress(OSError):
            latest = max(latest, path.stat().st_ctime, path.lstat().st_ctime)
    return latest


def labels_of(source: ModelSource, config: Message) -> dict[str, list[str]]:
    return {
        output.name: read_labels(find_file(source.folder, filename) or source.folder / filename)
        for output in config.output
        if (filename := output.label_filename)
    }


def pick_versions(config: Message, on_disk: list[int]) -> list[int]:
    on_disk = on_disk or ([1] if is_ensemble(config) else [])
    if not on_disk:
        raise ConfigError([Problem("the model has no version folder", "put its file in a folder named 1")])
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
        message = f"version_policy picks none of the versions on disk, {on_disk}"
        raise ConfigError([Problem(message, "change it, or add the version's folder", ("version_policy",))])
    return picked


@contextmanager
def _blaming(path: Path, text: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise LoadError(describe(path, map(examine_config(text).locate, error.problems))) from None
    except LoadError as error:
        raise LoadError(f"{path}: {error}") from None


def _subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not _is_stray(entry.name))


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in _STRAY_FOLDERS


def _is_models(parent: str, name: str) -> bool:
    if not name.startswith("."):
        return name not in _STRAY_FOLDERS and not f"{parent}/{name}".endswith(_HUB_RECORDS)
    return not (name.startswith(OWN_PREFIX) or _TOOLS_FILE.fullmatch(name))


def _may_run_in_place(files: Sequence[Path]) -> bool:
    for path in files:
        if path.name.lower() == CONFIG_FILE or path.parent.name == "configs":
            with suppress(OSError, LoadError):
                if path.suffix.lower() == ".pbtxt" and IN_PLACE in read_text(path):
                    return True
    return False

"""The list of a model's files, as it is stored and sent."""

import hashlib
import json
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, Field, model_validator

from inferbus.system.errors import LoadError, quoted
from inferbus_workers.repository.written_files import OWN_PREFIX

MAX_FILES = 200_000
OUTLINE_FILE_BYTES = 4 * 2**20
_IGNORED = {".git", "__pycache__", "__MACOSX", ".DS_Store", "lost+found"}


def is_plain_name(name: str) -> bool:
    """Whether it names one entry of a folder, and can travel as text."""
    sendable = name.encode(errors="replace")
    return name not in ("", ".", "..") and sendable.decode() == name and len(sendable) < 256 and not {*"/\0"} & {*name}


def is_ignored(path: str) -> bool:
    return any(name in _IGNORED or name.startswith(OWN_PREFIX) for name in path.split("/"))


def parents_of(paths: Iterable[str]) -> set[str]:
    return {path[:at] for path in paths for at, each in enumerate(path) if each == "/"}


def _checked_path(path: str) -> str:
    if len(path) > 2048 or not all(map(is_plain_name, path.split("/"))):
        raise ValueError(f"{quoted(path)} is not a UTF-8 path within the model's folder")
    return path


InnerPath = Annotated[str, AfterValidator(_checked_path)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class File(BaseModel, frozen=True):
    path: InnerPath
    size: int = Field(ge=0)
    executable: bool = False
    pieces: tuple[Digest, ...] = ()  # in the fleet's store; none if the file has not been sent
    tag: str = ""  # changes with the content, where there are no pieces to say so

    @property
    def version(self) -> int | None:
        return _version_of(self.path.partition("/")[0]) if "/" in self.path else None

    @property
    def in_outline(self) -> bool:
        """Configs and labels."""
        return self.size <= OUTLINE_FILE_BYTES and ("/" not in self.path or self.path.lower().endswith("txt"))

    @property
    def key(self) -> str:
        """Files with the same key have the same content."""
        return fingerprint(self.size, self.executable, self.pieces or self.tag)

    def needed_for(self, versions: Collection[int] | None) -> bool:
        return versions is None or self.version is None or self.version in versions


class Manifest(BaseModel, frozen=True):
    format: Literal[1] = 1
    files: tuple[File, ...] = Field(max_length=MAX_FILES)
    folders: tuple[InnerPath, ...] = Field((), max_length=MAX_FILES)  # since an empty one may be a version

    @model_validator(mode="after")
    def _check_clashes(self) -> Self:
        paths = {file.path for file in self.files}
        parents = parents_of([*paths, *self.folders])
        if len(paths) < len(self.files) or not paths.isdisjoint({*parents, *self.folders}):
            raise ValueError("a path occurs twice, or as both a file and a folder")
        return self

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def stamp(self, version: int | None = None) -> int:
        files = [(file.path, file.key) for file in self.files if version is None or file.version in (None, version)]
        return int(fingerprint(files, self.folders if version is None else ())[:13], 16)


def fingerprint(*values: object) -> str:
    """The same in every process."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def read_manifest(text: bytes) -> Manifest:
    try:
        return Manifest.model_validate_json(text)
    except pydantic.ValidationError as error:
        if error.errors()[0]["loc"] == ("format",):
            raise LoadError("its manifest was written by a newer inferbus; upgrade this host") from None
        raise LoadError(f"its manifest is not valid: {first_problem(error)}") from None


def first_problem(error: pydantic.ValidationError) -> str:
    return error.errors()[0]["msg"].removeprefix("Value error, ")


def describe(folder: Path) -> Manifest:
    """A folder's files, without reading them. Links are followed."""
    files, folders = [], []
    try:
        for path, status in _walk(folder, "", {os.path.realpath(folder)}):
            if stat.S_ISDIR(status.st_mode):
                folders.append(path)
            elif stat.S_ISREG(status.st_mode):
                tag = f"{status.st_dev}:{status.st_ino}:{status.st_mtime_ns}"
                files.append(File(path=path, size=status.st_size, executable=bool(status.st_mode & 0o100), tag=tag))
        return Manifest(files=tuple(files), folders=tuple(folders))
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None
    except pydantic.ValidationError as error:
        raise LoadError(f"{folder}: {first_problem(error)}") from None


def _walk(folder: Path, prefix: str, above: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    for entry in sorted(folder.iterdir()):
        if entry.name in _IGNORED or (entry.name.startswith(".") and not entry.exists()):  # an editor's lock
            continue
        yield prefix + entry.name, (status := entry.stat())
        if stat.S_ISDIR(status.st_mode) and (real := os.path.realpath(entry)) not in above:
            yield from _walk(entry, f"{prefix}{entry.name}/", above | {real})


def _version_of(name: str) -> int | None:
    return int(name) if name.isascii() and name.isdigit() and name == str(int(name)) else None

"""The list, in a model's folder, of the files that the model wrote itself.

Such a write is no change to the model, or a polling server would reload for ever one that writes as it starts. The list
is in the folder so that every host that reads the repository agrees.
"""

import contextlib
import json
import os
import stat
from pathlib import Path

import pydantic

OWN_PREFIX = ".inferbus-"  # of the list, and of the files that are on their way into the folder
LIST_FILE = f"{OWN_PREFIX}written.json"

FileStamp = tuple[int, int, int, int]


class WrittenFile(pydantic.BaseModel):
    states: list[str]  # the last two, since the list is saved before the file is replaced
    replaced: FileStamp | None = None  # the user's file that was there first


_LIST = pydantic.TypeAdapter(dict[str, WrittenFile])


def read_list(folder: Path) -> dict[str, WrittenFile]:
    """By path within the folder. Without a readable list, every file counts as the user's."""
    with contextlib.suppress(OSError, ValueError):
        return _LIST.validate_python(json.loads((folder / LIST_FILE).read_bytes()))
    return {}


def save_list(folder: Path, written: dict[str, WrittenFile]) -> None:
    (scratch := folder / f"{LIST_FILE}.new").write_text(json.dumps(_LIST.dump_python(written)))
    scratch.replace(folder / LIST_FILE)


def written_by_model(folder: Path) -> dict[str, WrittenFile]:
    """Those of the list that nobody has changed since."""
    return {path: entry for path, entry in read_list(folder).items() if is_as_written(folder / path, entry)}


def removed_by_user(folder: Path) -> list[str]:
    """Such as a cache that was emptied, or state that was reset."""
    return sorted(path for path in read_list(folder) if not os.path.lexists(folder / path))


def is_as_written(path: Path, entry: WrittenFile) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return state_of(path) in entry.states or state_of(path.resolve()) in entry.states
    return False


def state_of(path: Path) -> str:
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        return f"link to {os.readlink(path)}"
    return "folder" if stat.S_ISDIR(status.st_mode) else f"{status.st_size} {status.st_mtime_ns}"


def file_stamp(status: os.stat_result) -> FileStamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino

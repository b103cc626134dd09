"""Copies one version of a model's folder exactly as it was listed. All of this blocks."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from inferbus_workers.repository.folders import is_version
from inferbus_workers.repository.written_files import (
    OWN_PREFIX,
    FileStamp,
    WrittenFile,
    file_stamp,
    removed_by_user,
    written_by_model,
)
from inferbus_workers.sources.manifest import fingerprint, is_ignored

STEP_BYTES = 32 * 2**20  # between looks at whether the load was called off

_ENVIRONMENT_NAMES = {"bin", "etc", "include", "lib", "lib64", "man", "share", "pyvenv.cfg", "CACHEDIR.TAG"}
_FICLONE = 0x40049409


class ChangedError(Exception):
    """A file is no longer as it was listed. The argument is its path."""


class Original(NamedTuple):
    path: str  # with links followed
    size: int
    modified_ns: int
    changed_ns: int  # since `cp -p` sets the other
    inode: int

    @property
    def stamp(self) -> FileStamp:
        return self[1:]


@dataclass
class Listing:
    """By paths within the model's folder."""

    folder: Path
    folders: list[str] = field(default_factory=list)
    files: dict[str, Original] = field(default_factory=dict)
    links: list[str] = field(default_factory=list)  # to what stays where it is
    written: dict[str, WrittenFile] = field(default_factory=dict)  # by the model itself
    removed: list[str] = field(default_factory=list)  # of those, by the user

    @property
    def key(self) -> str:
        """The same until someone other than the model changes the folder."""
        stamps = {
            path: self.written[path].replaced if path in self.written else x.stamp for path, x in self.files.items()
        }
        folders, links = ([path for path in each if path not in self.written] for each in (self.folders, self.links))
        return fingerprint(folders, links, {path: stamp for path, stamp in stamps.items() if stamp})

    @property
    def size(self) -> int:
        return sum(file.size for file in set(self.files.values()))


def list_version(folder: Path, version: int, left_out: Path) -> Listing:
    """The other versions are only linked to. So are environments, which hold their own path, and `left_out`."""
    listing = Listing(folder)

    def stays(path: str, beside_python: bool) -> bool:
        """An environment does. Of a folder that holds a model's files too, only the environment's own folders do."""
        if beside_python and os.path.basename(path) in _ENVIRONMENT_NAMES:
            return True
        if is_version(path) or not _has_python(folder / path):
            return False
        names = {name for name in os.listdir(folder / path) if not name.startswith(".")}
        return "conda-meta" in names or names <= _ENVIRONMENT_NAMES

    def walk(prefix: str, above: set[str]) -> None:
        has_python = _has_python(folder / prefix)
        for name in sorted(os.listdir(folder / prefix)):
            if name.startswith(OWN_PREFIX):
                continue
            real = os.path.realpath(folder / (path := prefix + name))
            is_other = not prefix and is_version(name) and int(name) != version
            status = None if is_other or is_ignored(name) or not os.access(real, os.R_OK) else os.stat(real)
            if status and stat.S_ISREG(status.st_mode):
                listing.files[path] = _original(real, status)
            elif status and stat.S_ISDIR(status.st_mode) and real not in above and not stays(path, has_python):
                listing.folders.append(path)
                walk(f"{path}/", above | {real})
            else:
                listing.links.append(path)

    real = folder.resolve()
    walk("", {*map(str, (real, *real.parents, left_out.resolve()))})
    listing.written, listing.removed = written_by_model(folder), removed_by_user(folder)
    return listing


def copy(
    listing: Listing, target: Path, known: Mapping[Original, Path], in_use: Sequence[Path], called_off: threading.Event
) -> None:
    """`known` has files of earlier copies, whose room is shared. Raises `ChangedError` or `OSError`.

    What the model writes stays one file with that of the copies `in_use`, since their instances may be writing it.
    """
    for each in ("", *listing.folders):
        (target / each).mkdir(parents=True)
    for path in listing.links:
        (target / path).symlink_to(listing.folder / path)
    known = dict(known)
    for path, file in sorted(listing.files.items(), key=lambda each: -each[1].changed_ns):  # a log soon changes again
        if path in listing.written and any(_link_newer(each / path, target / path, file) for each in reversed(in_use)):
            continue
        if not (file in known and _link(known[file], target / path, file)):
            _copy_file(file, target / path, called_off)
            known[file] = target / path


def drop_broken_links(target: Path) -> None:
    """To the versions that have left the original since."""
    with contextlib.suppress(OSError):
        for entry in target.iterdir():
            if not entry.exists():
                entry.unlink()


def _original(path: str, status: os.stat_result) -> Original:
    return Original(path, *file_stamp(status))


def _has_python(folder: Path) -> bool:
    return any(os.path.lexists(f"{folder}/bin/{name}") for name in ("python", "python3"))


def _link(earlier: Path, target: Path, file: Original) -> bool:
    with contextlib.suppress(OSError):
        if _original(file.path, earlier.stat())[:3] == file[:3]:  # unless its model has written to it
            os.link(earlier, target)
            return True
    return False


def _link_newer(earlier: Path, target: Path, file: Original) -> bool:
    """Unless another host has written the original since."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := earlier.lstat()).st_mode) and status.st_mtime_ns >= file.modified_ns:
            os.link(earlier, target)
            return True
    return False


def _copy_file(file: Original, target: Path, called_off: threading.Event) -> None:
    try:
        source = open(file.path, "rb", buffering=0)  # noqa: SIM115
    except FileNotFoundError:
        raise ChangedError(file.path) from None
    with source, target.open("wb", buffering=0) as written:
        if _original(file.path, status := os.fstat(source.fileno())) == file:
            try:
                fcntl.ioctl(written, _FICLONE, source.fileno())  # on XFS, Btrfs and ZFS this takes no time or room
            except OSError:
                if file.size > STEP_BYTES and file.size > shutil.disk_usage(target).free:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
                while not called_off.is_set() and os.sendfile(written.fileno(), source.fileno(), None, STEP_BYTES):
                    pass
        if called_off.is_set():
            raise InterruptedError
        if _original(file.path, os.fstat(source.fileno())) != file:
            raise ChangedError(file.path)
    target.chmod(status.st_mode & 0o777 | stat.S_IRUSR)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))

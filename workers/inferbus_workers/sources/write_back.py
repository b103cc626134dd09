"""Carries what a model writes in its copy over to its real folder. All of this blocks.

A record beside the copy says how each file was when it was last carried over, so any process can go on after a kill.
A file of the user's is replaced only if it has not changed since the model got it, and is never removed.
"""

import contextlib
import fcntl
import json
import logging
import os
import shutil
import stat
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from inferbus_workers.repository.written_files import (
    OWN_PREFIX,
    WrittenFile,
    file_stamp,
    is_as_written,
    read_list,
    save_list,
    state_of,
)
from inferbus_workers.sources.copying import Listing
from inferbus_workers.sources.manifest import fingerprint

log = logging.getLogger(__name__)

CLOCK_TICK_NS = 20 * 10**6  # a file that is younger may be written again and keep its time

_RECORD, _LINKED, _LOCK = ".record", ".linked", ".write-back-lock"

_Entries = dict[str, list[int]]  # by path from the model's folder: mode, inode, size and time


@dataclass
class _Record:
    folder: str
    originals: dict[str, list[int]]  # the stamps of the files that were copied
    entries: _Entries
    warned: list[str]

    def save(self, tree: Path) -> None:
        (scratch := tree / f"{_RECORD}.new").write_text(json.dumps(asdict(self)))
        scratch.replace(tree / _RECORD)


def copy_in(tree: Path, folder: Path) -> Path:
    """Below its whole path, so that messages and `..` lead to the same places."""
    return tree.joinpath(*folder.parts[1:])


def start_record(tree: Path, listing: Listing) -> None:
    """Once the copy is whole."""
    originals = {path: list(file.stamp) for path, file in listing.files.items()}
    _Record(str(listing.folder), originals, _scan(tree, listing.folder), []).save(tree)


def link_surroundings(tree: Path, folder: Path) -> None:
    """Lets a path that leaves the copy by `..` reach what it would from the original."""
    for depth, (parent, mirror) in enumerate(zip(folder.parents, copy_in(tree, folder).parents, strict=False), 1):
        with contextlib.suppress(OSError), (tree / _LINKED).open("ab", buffering=0) as linked:
            for name in {*os.listdir(parent)} - {*os.listdir(mirror)}:
                with contextlib.suppress(FileExistsError):
                    (mirror / name).symlink_to(parent / name)
                    linked.write(os.fsencode(f"{'../' * depth}{name}\0"))


def has_record(tree: Path) -> bool:
    return (tree / _RECORD).exists()


def write_back(tree: Path) -> str:
    """Gives a digest that changes when the copy does."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), _locked(tree, fcntl.LOCK_SH):
        if not has_record(tree):
            return ""
        (tree / _LOCK).touch()
        with _locked(tree / _LOCK, fcntl.LOCK_EX):
            record = _Record(**json.loads((tree / _RECORD).read_text()))
            if (entries := _scan(tree, Path(record.folder))) != record.entries:
                time.sleep(CLOCK_TICK_NS / 1e9)
                if has_record(tree):  # or someone is emptying the cache
                    with _locked(Path(record.folder), fcntl.LOCK_EX):
                        _WriteBack(tree, record).run(entries)
                    record.save(tree)
            return fingerprint(sorted(entries.items()))
    return ""


class _WriteBack:
    def __init__(self, tree: Path, record: _Record) -> None:
        self._tree, self._record, self._folder = tree, record, Path(record.folder)
        self._copy = copy_in(tree, self._folder)
        self._written = read_list(self._folder)
        self._staged: dict[str, tuple[Path, Path]] = {}  # each new file under a hidden name, and its place

    def run(self, entries: _Entries) -> None:
        known, listed = self._record.entries, dict(self._written)
        for path in sorted(known.keys() - entries.keys(), reverse=True):
            with contextlib.suppress(OSError):
                if self._is_models(path) and self._written[path].replaced is None and self._is_from_here(path):
                    (os.rmdir if stat.S_ISDIR(known[path][0]) else os.unlink)(self._folder / path)
                    del self._written[path]
            del known[path]
        try:
            for path in sorted(path for path, entry in entries.items() if entry != known.get(path)):
                with self._reporting(path):
                    self._stage(path, entries[path])
                    if path not in self._staged:
                        known[path] = entries[path]
            with self._reporting("."):
                if self._written != listed:
                    save_list(self._folder, self._written)
                for path, (scratch, place) in self._staged.items():
                    with self._reporting(path):
                        if self._may_replace(path, entries[path]):  # still, as a large file takes long
                            scratch.replace(place)
                        known[path] = entries[path]
        finally:
            for scratch, _ in self._staged.values():
                scratch.unlink(missing_ok=True)

    def _stage(self, path: str, entry: list[int]) -> None:
        source, place, before = self._copy / path, self._folder / path, self._record.entries.get(path)
        if stat.S_ISDIR(entry[0]):
            if not place.is_dir():
                place.mkdir(stat.S_IMODE(entry[0]) | stat.S_IRWXU)
                self._written[path] = WrittenFile(states=[state_of(place)])
            return
        if not self._may_replace(path, entry):
            return
        if path.startswith("../") and place.exists() and place.samefile(source):
            replaced = self._written[path].replaced if path in self._written else None
            self._written[path] = WrittenFile(states=[state_of(place)], replaced=replaced)
            return
        earlier = self._written[path] if self._is_models(path) else None
        replaced = earlier.replaced if earlier else file_stamp(place.stat()) if place.exists() else None
        if before and before[1] == entry[1]:  # written in place, which on the original would have gone through a link
            place = place.resolve()
        (scratch := place.with_name(OWN_PREFIX + fingerprint(str(self._tree), path)[:20])).unlink(missing_ok=True)
        try:
            if stat.S_ISLNK(entry[0]):
                scratch.symlink_to(os.readlink(source).removeprefix(str(self._tree)))
            elif not (path.startswith("../") and _hard_link(source, scratch)):  # others may write to it too
                shutil.copy2(source, scratch)
                os.utime(scratch, ns=(entry[3], entry[3]))
                with scratch.open("rb") as file:
                    os.fsync(file.fileno())
        except OSError:
            scratch.unlink(missing_ok=True)
            raise
        self._staged[path] = scratch, place
        states = [*([state_of(place)] if earlier else []), state_of(scratch)]
        self._written[path] = WrittenFile(states=states, replaced=replaced)

    def _may_replace(self, path: str, entry: list[int]) -> bool:
        place, original = self._folder / path, self._record.originals.get(path)
        if not os.path.lexists(place):
            return original is None or (path in self._written and self._written[path].replaced is None)
        if place.exists() and list(file_stamp(place.stat())) == original:
            return True
        if path.startswith("../") and place.exists() and place.samefile(self._copy / path):
            return True
        if self._is_models(path):  # between two copies of a model, the later write wins
            return self._is_from_here(path) or place.is_symlink() or place.stat().st_mtime_ns <= entry[3]
        if path in self._linked and place.lstat().st_ctime_ns <= entry[3]:  # the model has replaced the link to it
            return True
        self._warn(path, "someone else has changed that file since the model was loaded, and theirs stays")
        return False

    @cached_property
    def _linked(self) -> set[str]:
        with contextlib.suppress(OSError):
            return {*os.fsdecode((self._tree / _LINKED).read_bytes()).split("\0")}
        return set()

    def _is_models(self, path: str) -> bool:
        return path in self._written and is_as_written(self._folder / path, self._written[path])

    def _is_from_here(self, path: str) -> bool:
        """Whether the real file is as this copy last had it."""
        known, status = self._record.entries.get(path), (self._folder / path).lstat()
        return known is not None and (not stat.S_ISREG(status.st_mode) or status.st_mtime_ns == known[3])

    @contextlib.contextmanager
    def _reporting(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # the model has removed the file, or the user its folder
            pass
        except OSError as error:
            self._warn(path, f"{error.strerror}; until that is mended, it lasts only as long as the model is loaded")

    def _warn(self, path: str, reason: str) -> None:
        if reason not in self._record.warned:
            self._record.warned.append(reason)
            log.warning("cannot keep what a model wrote to %s: %s", self._folder / path, reason)


def _hard_link(source: Path, target: Path) -> bool:
    with contextlib.suppress(OSError):
        os.link(source, target)
        return True
    return False


def _scan(tree: Path, folder: Path) -> _Entries:
    """With what was made beside the folder, by a path with `..`. Links that only stand for an original are left out."""
    entries: _Entries = {}
    copy = copy_in(tree, folder)

    def walk(parent: str, prefix: str, skipped: str = "") -> None:
        with contextlib.suppress(FileNotFoundError, PermissionError), os.scandir(parent) as found:
            for each in found:
                if each.name in (skipped, "__pycache__"):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    if each.is_symlink() and (skipped or f"{tree}{os.readlink(each)}" == each.path):
                        continue
                    status = each.stat(follow_symlinks=False)
                    if stat.S_ISDIR(mode := status.st_mode):
                        entries[prefix + each.name] = [mode, 0, 0, 0]
                        walk(each.path, f"{prefix}{each.name}/")
                    elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                        entries[prefix + each.name] = [mode, status.st_ino, status.st_size, status.st_mtime_ns]

    walk(str(copy), "")
    for depth, inner in enumerate([copy, *copy.parents][: len(folder.parts) - 2], 1):
        walk(str(inner.parent), "../" * depth, inner.name)
    return entries


@contextlib.contextmanager
def _locked(path: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS has no such lock
            fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)

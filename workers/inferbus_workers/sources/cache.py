"""The folder in which a host keeps the models that it has fetched. Any number of processes may share it.

Each state of a model is a tree of its own, which never changes under a running model. Whoever uses a tree holds a
shared lock on it, and the least recently used of the others make room for a new one.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from inferbus.system import tasks
from inferbus.system.errors import LoadError
from inferbus_workers.repository.folders import files_of
from inferbus_workers.sources.base import Checkout
from inferbus_workers.sources.manifest import File, fingerprint

Read = Callable[[File], AsyncIterator[bytes]]
Ledger = dict[str, list[object]]  # by path: the file's key, and its size and time once it had been verified

FILES_AT_ONCE = 4
_LOCK_POLL_S = 0.05
# A model's name never begins with a dot.
_LEDGER, _BUILD_LOCK = ".ledger", ".lock"


class ModelCache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder.absolute()
        self._root = self.folder / "v1"
        self.max_bytes = max_bytes

    async def checkout(
        self,
        name: str,
        files: Sequence[File],
        folders: Sequence[str],
        read: Read,
        blanks: Sequence[File] = (),
        changed_at: float = 0,
    ) -> Checkout:
        """`read` gives a file's verified bytes. `blanks` get their names and sizes, and no content."""
        contents = [[(file.path, file.key) for file in files], [(file.path, file.size) for file in blanks], folders]
        tree = self._root / f"{fingerprint(name)[:12]}-{fingerprint(contents)[:20]}"
        try:
            checkout = Checkout(tree / name, made_by_model := set[Path](), changed_at)
            weakref.finalize(checkout, os.close, await hold(tree))
            async with building(tree):
                ledger, missing = await asyncio.to_thread(self._prepare, checkout.folder, files, folders, blanks)
                try:
                    await tasks.each(
                        missing, lambda file: _download(checkout.folder, file, read, ledger), FILES_AT_ONCE
                    )
                finally:  # what has arrived is kept for the next try
                    (tree / _LEDGER).write_text(json.dumps(ledger))
            supplied = {checkout.folder / file.path for file in (*files, *blanks)}
            made_by_model |= {*await asyncio.to_thread(files_of, checkout.folder)} - supplied
        except OSError as error:
            message = f"cannot write to the model cache {self.folder}: {error.strerror}; see --model-cache-dir"
            raise LoadError(message) from None
        return checkout

    def _prepare(
        self, folder: Path, files: Sequence[File], folders: Sequence[str], blanks: Sequence[File]
    ) -> tuple[Ledger, list[File]]:
        for each in {folder, *(folder / x for x in folders), *((folder / x.path).parent for x in (*files, *blanks))}:
            each.mkdir(parents=True, exist_ok=True)
        for blank in blanks:
            with (folder / blank.path).open("ab") as hole:
                if hole.tell() != blank.size:
                    hole.truncate(blank.size)
        ledger = _intact_files(folder)
        missing = [file for file in files if file.path not in ledger]
        for file in missing:
            (folder / file.path).unlink(missing_ok=True)
        if missing:
            missing = self._link_known(folder, missing, ledger)
        if missing and not blanks:
            self._make_room(sum(file.size for file in missing))
        return ledger, missing

    def _link_known(self, folder: Path, files: list[File], ledger: Ledger) -> list[File]:
        """Take what other states of the model have already, and give the rest."""
        known: dict[object, Path] = {}
        for tree in self._root.glob(f"{fingerprint(folder.name)[:12]}-*"):
            other = tree / folder.name
            known |= {entry[0]: other / path for path, entry in _intact_files(other).items()}
        for file in files:
            with contextlib.suppress(KeyError, OSError):
                os.link(known[file.key], folder / file.path)
                ledger[file.path] = _entry(folder / file.path, file.key)
        return [file for file in files if file.path not in ledger]

    def _make_room(self, needed: int) -> None:
        trees = {}
        for tree in self._root.iterdir():
            with contextlib.suppress(OSError):  # another process has evicted it
                trees[tree] = tree.stat().st_mtime_ns, _disk_use(tree)
        for tree in sorted(trees, key=lambda tree: trees[tree][0]):
            distinct = {inode: size for _, use in trees.values() for inode, size in use.items()}
            if sum(distinct.values()) + needed <= self.max_bytes:
                return
            if evict(tree):
                del trees[tree]


@contextlib.asynccontextmanager
async def building(tree: Path) -> AsyncIterator[None]:
    """One process at a time."""
    with (tree / _BUILD_LOCK).open("ab") as lock:
        while not _try_lock(lock.fileno(), fcntl.LOCK_EX):
            await asyncio.sleep(_LOCK_POLL_S)
        yield


async def hold(tree: Path) -> int:
    """Nobody evicts it until the descriptor is closed."""
    while True:
        tree.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as on_failure:
            on_failure.callback(os.close, held := os.open(tree, os.O_RDONLY))
            if _try_lock(held, fcntl.LOCK_SH) and os.path.samestat(os.fstat(held), tree.stat()):
                os.utime(held)
                on_failure.pop_all()
                return held
        await asyncio.sleep(_LOCK_POLL_S)  # it is being evicted


def evict(tree: Path) -> bool:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, held := os.open(tree, os.O_RDONLY))
        if _try_lock(held, fcntl.LOCK_EX) and os.path.samestat(os.fstat(held), tree.stat()):
            for record in tree.glob(".*"):  # first, so that half a tree never passes for a whole one
                if record.is_file():
                    record.unlink()
            shutil.rmtree(tree)
            return True
    return False


def _try_lock(descriptor: int, kind: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        return True
    return False


async def _download(folder: Path, file: File, read: Read, ledger: Ledger) -> None:
    with (path := folder / file.path).open("wb") as target:
        async for piece in read(file):
            await asyncio.to_thread(target.write, piece)
        if target.tell() != file.size:
            raise LoadError(f"{file.path} arrived with {target.tell()} of its {file.size} bytes")
        target.flush()
        await asyncio.to_thread(os.fdatasync, target.fileno())  # or after a power cut the ledger could be wrong
    path.chmod(0o755 if file.executable else 0o644)
    ledger[file.path] = _entry(path, file.key)


def _entry(path: Path, key: object) -> list[object]:
    status = path.stat()
    return [key, status.st_size, status.st_mtime_ns]


def _intact_files(folder: Path) -> Ledger:
    intact: Ledger = {}
    with contextlib.suppress(OSError, ValueError):
        for path, entry in json.loads((folder.parent / _LEDGER).read_text()).items():
            with contextlib.suppress(OSError):
                if _entry(folder / path, entry[0]) == entry:
                    intact[path] = entry
    return intact


def _disk_use(tree: Path) -> dict[int, int]:
    """By inode, since trees share files."""
    statuses = (os.lstat(os.path.join(parent, name)) for parent, _, names in os.walk(tree) for name in names)
    return {status.st_ino: status.st_blocks * 512 for status in statuses}

"""A folder's model runs from a copy, so that nothing but a load changes its answers.

Runtimes map their weights, models read files late, and instances start again after a crash, with more traffic, or on
demand. The workers of a host share each copy, and the last to let go of it removes it.
"""

import asyncio
import atexit
import contextlib
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path

from inferbus.config.parameters import read_switch
from inferbus.protocol.protos import Message
from inferbus.system.errors import LoadError, quoted
from inferbus.system.sizes import shown_size
from inferbus_workers.repository.folders import ModelSource
from inferbus_workers.sources import checksums, copying
from inferbus_workers.sources.base import Checkout
from inferbus_workers.sources.cache import ModelCache, building, evict, hold
from inferbus_workers.sources.manifest import fingerprint

log = logging.getLogger(__name__)

IN_PLACE = "inferbus.in_place"
AHEAD_BYTES = 2**30  # of the models that no request has needed yet, only so much is copied
COPIES_AT_ONCE = 3

_WHOLE = ".whole"
_ADVICE = f"give --model-cache-dir a writable disk with room, or let the model run in place with {IN_PLACE}"


def runs_in_place(config: Message) -> bool:
    return read_switch(config, IN_PLACE, False)


class Snapshots:
    def __init__(self, cache: ModelCache) -> None:
        self.taken: list[Snapshot] = []
        self.turns = asyncio.Semaphore(COPIES_AT_ONCE)
        self._cache = cache
        self._opening = asyncio.Lock()

    async def take(self, source: ModelSource) -> "Snapshot":
        """Notes how the files are now. They are copied when they are fetched."""
        folder = source.folder.parent.resolve() / source.folder.name
        try:
            async with self._opening:
                root = await asyncio.to_thread(lambda: self._root)
            listing = await asyncio.to_thread(copying.list_version, folder, source.version, self._cache.folder)
        except OSError as error:
            raise LoadError(f"cannot copy {folder}: {error}; {_ADVICE}") from None
        self.taken.append(snapshot := Snapshot(self, root, listing, source))
        return snapshot

    async def copy_ahead(self, snapshot: "Snapshot") -> None:
        """For one that loads on demand."""
        if snapshot.copy is None and self._idle_bytes() + snapshot.size <= min(AHEAD_BYTES, self._cache.max_bytes):
            await snapshot.make_copy()

    async def trim(self) -> None:
        """The copies of models that are not loaded just now stay within the cache's size."""
        while self._idle_bytes() > self._cache.max_bytes:
            await min(self._idle(), key=lambda each: each.used_at).drop_copy()

    async def release(self, snapshots: Collection["Snapshot"]) -> None:
        for snapshot in snapshots:
            await snapshot.drop_copy()
            with contextlib.suppress(ValueError):
                self.taken.remove(snapshot)

    def with_original_paths(self, message: str) -> str:
        return re.sub(rf"{re.escape(str(self._root))}/[0-9a-f]+", "", message) if "_root" in vars(self) else message

    @cached_property
    def _root(self) -> Path:
        try:
            (root := self._cache.folder / "copies").mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
        except OSError:
            (root := Path(tempfile.mkdtemp(prefix="inferbus-"), "copies")).mkdir()
            atexit.register(shutil.rmtree, root.parent, ignore_errors=True)
        for tree in root.iterdir():  # of workers that were killed
            evict(tree)
        return root.resolve()

    def _idle(self) -> list["Snapshot"]:
        return [each for each in self.taken if each.copy is not None and not each.is_in_use()]

    def _idle_bytes(self) -> int:
        return sum(each.size for each in self._idle())


class Snapshot:
    """One version's files, as they were when it was loaded."""

    def __init__(self, owner: Snapshots, root: Path, listing: copying.Listing, source: ModelSource) -> None:
        self.listing, self.size = listing, listing.size
        self.copy: Path | None = None
        self.used_at = 0.0
        self.is_in_use: Callable[[], bool] = lambda: True
        self._owner, self._runs_code = owner, source.config.backend == "python"
        self._tree = root / fingerprint(str(listing.folder), listing.folders, listing.files, listing.links)[:20]
        self._held: int | None = None
        self._changing = asyncio.Lock()

    async def fetch(self, versions: Collection[int] | None = None) -> Checkout:
        copy = await self.make_copy()
        self.used_at = time.monotonic()
        await checksums.verify(copy, str(self.listing.folder), versions)
        if self._runs_code:
            await asyncio.to_thread(copying.link_surroundings, self.listing.folder, copy)
        return Checkout(copy)

    async def make_copy(self) -> Path:
        async with self._changing:
            try:
                self.copy = self.copy or await self._build()
            except copying.ChangedError as error:
                raise LoadError(f"{error} has changed since the load began; load the model again") from None
            except OSError as error:
                problem = f"cannot copy {self.listing.folder} ({shown_size(self.size)}) to {self._tree.parent}"
                raise LoadError(f"{problem}: {error.strerror}; {_ADVICE}") from None
            finally:
                if self.copy is None:
                    await self._let_go()
            return self.copy

    async def drop_copy(self) -> None:
        async with self._changing:
            copy, self.copy = self.copy, None
            if copy and self._runs_code and (written := await asyncio.to_thread(self._written_in, copy)):
                advice = f"to keep it, write to another folder, or set {IN_PLACE}"
                log.warning("model %s wrote %s in its copy, which goes now; %s", quoted(copy.name), written, advice)
            await self._let_go()

    async def _build(self) -> Path:
        self._held = self._held or await hold(self._tree)
        # Below its whole path, so that messages and `..` lead to the same places.
        target, called_off = self._tree.joinpath(*self.listing.folder.parts[1:]), threading.Event()
        async with building(self._tree):
            if not (self._tree / _WHOLE).exists():
                known = {
                    file: other.copy / path
                    for other in self._owner.taken
                    if other.copy is not None and other.listing.folder == self.listing.folder
                    for path, file in other.listing.files.items()
                }
                async with self._owner.turns:
                    await asyncio.to_thread(shutil.rmtree, target, ignore_errors=True)
                    work = asyncio.create_task(asyncio.to_thread(copying.copy, self.listing, target, known, called_off))
                    try:
                        await asyncio.shield(work)
                    finally:
                        called_off.set()
                        await asyncio.gather(work, return_exceptions=True)
                (self._tree / _WHOLE).touch()
        return target

    def _written_in(self, copy: Path) -> str:
        with contextlib.suppress(OSError):
            for parent, _, names in os.walk(copy):
                for path in (Path(parent, name) for name in names):
                    listed, status = self.listing.files.get(relative := str(path.relative_to(copy))), path.lstat()
                    if not path.is_symlink() and (listed is None or status.st_mtime_ns > listed.modified_ns):
                        return quoted(relative)
        return ""

    async def _let_go(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            os.close(held)
            await asyncio.to_thread(evict, self._tree)

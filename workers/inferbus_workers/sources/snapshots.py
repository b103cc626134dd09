"""A folder's model runs from a copy, so that nothing but a load changes its answers.

Runtimes map their weights, models read files late, and instances start again after a crash, with more traffic, or on
demand. The workers of a host share each copy, and the last to let go of it removes it. What a model writes in
its copy is written back to the real folder: after its load, every second or so, when it unloads, and after a kill.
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
from functools import cached_property, partial
from pathlib import Path

from inferbus.config.parameters import read_switch
from inferbus.protocol.protos import Message
from inferbus.system import tasks
from inferbus.system.errors import LoadError
from inferbus.system.sizes import shown_size
from inferbus_workers.repository.folders import IN_PLACE, ModelSource, files_of
from inferbus_workers.repository.written_files import removed_by_user
from inferbus_workers.sources import checksums, copying
from inferbus_workers.sources.base import Checkout
from inferbus_workers.sources.cache import ModelCache, building, evict, hold
from inferbus_workers.sources.manifest import fingerprint
from inferbus_workers.sources.write_back import copy_in, has_record, link_surroundings, start_record, write_back

log = logging.getLogger(__name__)

AHEAD_BYTES = 2**30  # of the models that no request has needed yet, only so much is copied
COPIES_AT_ONCE = 3
COPY_TRIES = 3
WRITE_BACK_EVERY_S = 1
WRITE_BACK_CPU_SHARE = 0.01  # so that with very many files it is less often

IsIdle = Callable[["Snapshot"], bool]  # its version is not loaded just now

_ADVICE = f"give --model-cache-dir a writable disk with room, or let the model run in place with {IN_PLACE}"


def runs_in_place(config: Message) -> bool:
    return read_switch(config, IN_PLACE, False)


class Snapshots:
    def __init__(self, cache: ModelCache) -> None:
        self.taken: list[Snapshot] = []
        self.turns = asyncio.Semaphore(COPIES_AT_ONCE)
        self._cache = cache
        self._opening = asyncio.Lock()
        self._writing_back: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._writing_back = tasks.spawn(self._keep_writing_back())

    async def close(self) -> None:
        await tasks.cancel(*filter(None, [self._writing_back]))
        await self.release([*self.taken])

    async def take(self, source: ModelSource, stamp: int = 0) -> "Snapshot":
        """Notes how the files are now, which `stamp` stands for. They are copied when they are fetched."""
        folder = source.folder.parent.resolve() / source.folder.name
        try:
            async with self._opening:
                root = await asyncio.to_thread(lambda: self._root)
            for tree in root.glob(f"{_prefix_of(folder)}*"):  # so that this load sees all that earlier ones wrote
                await asyncio.to_thread(_write_back_and_evict, tree)
            relist = partial(copying.list_version, folder, source.version, self._cache.folder)
            listing = await asyncio.to_thread(relist)
        except OSError as error:
            raise LoadError(f"cannot copy {folder}: {error}; {_ADVICE}") from None
        self.taken.append(snapshot := Snapshot(self, root, listing, relist, source, stamp))
        return snapshot

    def copy_of(self, model: str, stamp: int) -> Path | None:
        """Of a version that was loaded when its files had that stamp."""
        return next(
            (each.copy for each in self.taken if (each.model, each.stamp) == (model, stamp) and each.copy), None
        )

    async def copy_ahead(self, snapshot: "Snapshot", is_idle: IsIdle) -> None:
        """For one that loads on demand."""
        room = min(AHEAD_BYTES, self._cache.max_bytes) - self._idle_bytes(is_idle)
        if snapshot.copy is None and snapshot.size <= room:
            await snapshot.make_copy()

    async def trim(self, is_idle: IsIdle) -> None:
        """The copies of models that are not loaded just now stay within the cache's size."""
        while self._idle_bytes(is_idle) > self._cache.max_bytes:
            await min(self._idle(is_idle), key=lambda each: each.used_at).drop_copy()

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
            _write_back_and_evict(tree.resolve())
        return root.resolve()

    async def _keep_writing_back(self) -> None:
        def write_back_all(trees: set[Path]) -> float:
            began = time.thread_time()
            for tree in trees:
                _write_back(tree)
            return time.thread_time() - began

        while True:
            trees = {each.tree for each in self.taken if each.copy and each.runs_code}
            cpu_s = await asyncio.to_thread(write_back_all, trees) if trees else 0
            await asyncio.sleep(max(WRITE_BACK_EVERY_S, min(cpu_s / WRITE_BACK_CPU_SHARE, 60)))

    def _idle(self, is_idle: IsIdle) -> list["Snapshot"]:
        return [each for each in self.taken if each.copy is not None and is_idle(each)]

    def _idle_bytes(self, is_idle: IsIdle) -> int:
        return sum(each.size for each in self._idle(is_idle))


class Snapshot:
    """One version's files, as they were when it was loaded."""

    def __init__(
        self,
        owner: Snapshots,
        root: Path,
        listing: copying.Listing,
        relist: Callable[[], copying.Listing],
        source: ModelSource,
        stamp: int,
    ) -> None:
        self.listing, self.size = listing, listing.size
        self.copy: Path | None = None
        self.used_at = 0.0
        self.model, self.stamp = source.config.name, stamp
        self._owner, self.runs_code = owner, source.config.backend == "python"
        self.tree = root / f"{_prefix_of(listing.folder)}{fingerprint(listing.key, listing.removed)[:12]}"
        self._relist, self._version = relist, source.version
        self._as_loaded = ""
        self._held: int | None = None
        self._changing = asyncio.Lock()

    async def fetch(self, versions: Collection[int] | None = None) -> Checkout:
        copy = await self.make_copy()
        self.used_at = time.monotonic()
        await checksums.verify(copy, str(self.listing.folder), versions)
        if self.runs_code:
            await asyncio.to_thread(link_surroundings, self.tree, self.listing.folder)
        return Checkout(copy, await asyncio.to_thread(self._made_by_model, copy))

    async def note_loaded(self) -> None:
        self._as_loaded = await asyncio.to_thread(_write_back, self.tree) if self.copy else ""

    async def was_written_to(self) -> bool:
        """Since its load, in ways that the folder's stamp leaves out. Loading it again may give another model."""
        if not (self.copy and self._as_loaded):
            return False
        now = await asyncio.to_thread(_write_back, self.tree)
        removed = await asyncio.to_thread(removed_by_user, self.listing.folder)
        return now != self._as_loaded or not {*removed} <= {*self.listing.removed}

    async def make_copy(self) -> Path:
        async with self._changing:
            try:
                self.copy = self.copy or await self._build()
            except copying.ChangedError as error:
                raise LoadError(f"{error} has changed since the load began; load the model again") from None
            except OSError as error:
                problem = f"cannot copy {self.listing.folder} ({shown_size(self.size)}) to {self.tree.parent}"
                raise LoadError(f"{problem}: {error.strerror}; {_ADVICE}") from None
            finally:
                if self.copy is None:
                    await self._let_go()
            return self.copy

    async def drop_copy(self) -> None:
        async with self._changing:
            self.copy = None
            await self._let_go()

    async def _build(self) -> Path:
        self._held = self._held or await hold(self.tree)
        async with building(self.tree):
            for tries_left in reversed(range(COPY_TRIES)):
                try:
                    if not has_record(self.tree):
                        await self._copy_files()
                except copying.ChangedError:  # perhaps only by what another copy wrote back
                    if not tries_left or (await asyncio.to_thread(self._relist)).key != self.listing.key:
                        raise
        return copy_in(self.tree, self.listing.folder)

    async def _copy_files(self) -> None:
        target, called_off = copy_in(self.tree, self.listing.folder), threading.Event()
        async with self._owner.turns:
            with contextlib.suppress(OSError):
                if (now := await asyncio.to_thread(self._relist)).key == self.listing.key:
                    self.listing = now
            known: dict[copying.Original, Path] = {}
            in_use: list[Path] = []
            for other in self._owner.taken:
                if other.copy is not None and other.listing.folder == self.listing.folder:
                    known |= {file: other.copy / path for path, file in other.listing.files.items()}
                    in_use.append(other.copy)
            await asyncio.to_thread(shutil.rmtree, target, ignore_errors=True)
            work = asyncio.create_task(asyncio.to_thread(copying.copy, self.listing, target, known, in_use, called_off))
            try:
                await asyncio.shield(work)
            finally:
                called_off.set()
                await asyncio.gather(work, return_exceptions=True)
        await asyncio.to_thread(start_record, self.tree, self.listing)

    def _made_by_model(self, copy: Path) -> set[Path]:
        listing = self.listing
        made = {path for path, entry in listing.written.items() if entry.replaced is None}
        supplied, linked = (
            {copy / path for path in listing.files.keys() - made},
            {copy / path for path in listing.links},
        )
        files = files_of(copy, self._version) if self.runs_code else []
        return {path for path in files if path not in supplied and linked.isdisjoint([path, *path.parents])}

    async def _let_go(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            os.close(held)
            await asyncio.to_thread(_write_back_and_evict, self.tree)


def _prefix_of(folder: Path) -> str:
    return fingerprint(str(folder))[:8]


def _write_back(tree: Path) -> str:
    try:
        return write_back(tree)
    except (OSError, ValueError) as error:
        log.warning("cannot keep what a model wrote in its copy %s: %s", tree, error)
        return ""


def _write_back_and_evict(tree: Path) -> None:
    """It stays if any worker still runs from it."""
    _write_back(tree)
    evict(tree)

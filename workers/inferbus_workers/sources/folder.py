"""A repository on this host's disk."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inferbus_workers.repository.folders import files_of, find_models, stamp_of
from inferbus_workers.sources import checksums
from inferbus_workers.sources.base import Checkout, ModelArtifact


@dataclass(frozen=True)
class FolderArtifact:
    name: str
    folder: Path
    from_fleet = stalled = False
    asked_stamp = 0

    @property
    def where(self) -> str:
        return str(self.folder)

    async def size(self) -> int:
        return await asyncio.to_thread(lambda: sum(map(_size_of, files_of(self.folder))))

    async def stamp(self, version: int | None = None) -> int:
        return await asyncio.to_thread(stamp_of, self.folder, version)

    async def outline(self) -> Checkout:
        return Checkout(self.folder)

    async def fetch(self, versions: Collection[int] | None = None) -> Checkout:
        await checksums.verify(self.folder, self.where, versions)
        return Checkout(self.folder)


class FolderSource:
    remote = False

    def __init__(self, repository: Path) -> None:
        self._repository = repository
        self.where = str(repository)

    async def scan(self) -> Mapping[str, ModelArtifact]:
        folders = await asyncio.to_thread(find_models, [self._repository])
        return {name: FolderArtifact(name, folder) for name, folder in folders.items()}


def _size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0

"""What the models that lie elsewhere have in common."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager

from inferbus.system.errors import InferError, LoadError
from inferbus_workers.sources.base import Checkout
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.manifest import File, Manifest


class RemoteArtifact(ABC):
    """It stands for one state of a model, so a source makes another when the model changes."""

    from_fleet = True
    stalled = False
    asked_stamp = 0

    def __init__(self, name: str, where: str, size: int, stamp: int, cache: ModelCache, changed_at: float = 0) -> None:
        self.name, self.where = name, where
        self._size, self._stamp, self._changed_at = size, stamp, changed_at
        self._cache = cache

    async def size(self) -> int:
        return self._size

    async def stamp(self, version: int | None = None) -> int:
        if version is None:
            return self._stamp
        with self._explained():
            return (await self._manifest([version])).stamp(version)

    async def outline(self) -> Checkout:
        with self._explained():
            manifest = await self._manifest(outline=True)
            files, blanks = ([file for file in manifest.files if file.in_outline is kept] for kept in (True, False))
            return await self._cache.checkout(self.name, files, manifest.folders, self._read, blanks)

    async def fetch(self, versions: Collection[int] | None = None) -> Checkout:
        with self._explained():
            manifest = await self._manifest(versions)
            files = [file for file in manifest.files if file.needed_for(versions)]
            checkout = await self._cache.checkout(self.name, files, manifest.folders, self._read, (), self._changed_at)
            await self._confirm(checkout, versions)
            return checkout

    @abstractmethod
    async def _manifest(self, versions: Collection[int] | None = None, outline: bool = False) -> Manifest:
        """One with which those files can be read."""

    @abstractmethod
    def _read(self, file: File) -> AsyncIterator[bytes]: ...

    def _note_failure(self, error: InferError) -> str:
        """Gives advice to add to the message."""
        return ""

    async def _confirm(self, checkout: Checkout, versions: Collection[int] | None) -> None:  # noqa: B027
        """Raise if what has arrived must not be served."""

    @contextmanager
    def _explained(self) -> Iterator[None]:
        self.stalled = False
        try:
            yield
        except InferError as error:
            self.stalled = True
            raise LoadError(f"cannot fetch {self.where}: {error}{self._note_failure(error)}") from None

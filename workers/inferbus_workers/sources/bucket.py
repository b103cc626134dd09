"""A repository in a bucket. A model is offered only once its objects have stopped changing."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from pathlib import Path

import pydantic

from inferbus.system.errors import Code, InferError, LoadError, SetupError, quoted
from inferbus_workers.repository.folders import CONFIG_FILE
from inferbus_workers.sources import checksums
from inferbus_workers.sources.base import Checkout, ModelArtifact
from inferbus_workers.sources.bucket_client import BucketClient, Stored
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.manifest import (
    File,
    Manifest,
    fingerprint,
    first_problem,
    is_ignored,
    is_plain_name,
    parents_of,
)
from inferbus_workers.sources.remote import RemoteArtifact

log = logging.getLogger(__name__)

QUIET_S = 2  # how long a model's objects must rest before they are taken as whole
FIRST_SCAN_PATIENCE_S = 60
RANGE_BYTES = 16 * 2**20


class BucketArtifact(RemoteArtifact):
    from_fleet = False

    def __init__(self, name: str, objects: Sequence[Stored], client: BucketClient, cache: ModelCache) -> None:
        self.objects, self.repository, self._client = objects, client.address.text, client
        self._by_path = {each.path.partition("/")[2]: each for each in objects}
        self._confirmed: set[Path] = set()
        stamp = int(fingerprint(objects)[:13], 16)
        size, changed_at = sum(each.size for each in objects), max((each.modified_s for each in objects), default=0)
        super().__init__(name, f"{self.repository}/{name}", size, stamp, cache, changed_at)

    async def _manifest(self, versions: Collection[int] | None = None, outline: bool = False) -> Manifest:
        return self._describe(self.objects)

    async def _read(self, file: File) -> AsyncIterator[bytes]:
        for start in range(0, file.size, RANGE_BYTES):
            yield await self._client.read(self._by_path[file.path], start, min(start + RANGE_BYTES, file.size))

    async def _confirm(self, checkout: Checkout, versions: Collection[int] | None) -> None:
        def needed(objects: Sequence[Stored]) -> list[File]:
            return [file for file in self._describe(objects).files if file.needed_for(versions)]

        if checkout.folder not in self._confirmed:  # so that a cached model loads again while the bucket is away
            if needed(await list_model(self._client, self.name)) != needed(self.objects):
                raise InferError(Code.ABORTED, "its objects have changed since they were listed")
            await checksums.verify(checkout.folder, self.where, versions)
            self._confirmed.add(checkout.folder)

    def _describe(self, objects: Sequence[Stored]) -> Manifest:
        by_path = {each.path.partition("/")[2]: each for each in objects}
        parents = parents_of(by_path)
        # Consoles and sync tools mark a folder by an empty object, which is listed like a file.
        markers = {path for path, each in by_path.items() if not each.size and (path in parents or path.isdigit())}
        try:
            files = tuple(
                File(path=path, size=each.size, tag=fingerprint(self.repository, each))
                for path, each in by_path.items()
                if path not in markers
            )
            return Manifest(files=files, folders=tuple(sorted(parents | markers)))
        except pydantic.ValidationError as error:
            raise LoadError(f"{self.where}: {first_problem(error)}") from None


class BucketSource:
    remote = True

    def __init__(self, client: BucketClient, cache: ModelCache) -> None:
        self.where = client.address.text
        self._client, self._cache = client, cache
        self._artifacts: dict[str, BucketArtifact] = {}
        self._scanned = False

    async def scan(self) -> Mapping[str, ModelArtifact]:
        listed, give_up_at = await self._list(), time.monotonic() + FIRST_SCAN_PATIENCE_S
        if not self._scanned:  # so that a start does not wait for models that have long been at rest
            old = time.time() - QUIET_S
            self._accept({name: each for name, each in listed.items() if all(x.modified_s < old for x in each)})
        while changed := [name for name in {*listed, *self._artifacts} if listed.get(name) != self._known(name)]:
            await asyncio.sleep(QUIET_S)
            earlier, listed = listed, await self._list()
            self._accept({name: listed.get(name) for name in changed if listed.get(name) == earlier.get(name)})
            if self._scanned:
                break
            if time.monotonic() > give_up_at:
                log.warning("%s: leaving out the models that are still changing, among %s", self.where, quoted(changed))
                break
        if not (self._scanned or listed):
            log.warning("%s has no models; check its path", self.where)
        self._scanned = True
        return dict(self._artifacts)

    def _known(self, name: str) -> Sequence[Stored] | None:
        return self._artifacts[name].objects if name in self._artifacts else None

    def _accept(self, models: Mapping[str, Sequence[Stored] | None]) -> None:
        for name, objects in models.items():
            if objects:
                self._artifacts[name] = BucketArtifact(name, objects, self._client, self._cache)
            else:
                self._artifacts.pop(name, None)

    async def _list(self) -> dict[str, list[Stored]]:
        try:
            objects = await self._client.list()
        except InferError as error:
            raise SetupError(f"cannot read the model repository {self.where}: {error}") from None
        models = _by_model(objects)
        if any(each.path == CONFIG_FILE for each in objects) and any(name.isdigit() for name in models):
            raise SetupError(f"{self.where} is one model; give --model-repository the path that holds it")
        return models


async def list_model(client: BucketClient, name: str) -> list[Stored]:
    return _by_model(await client.list(name)).get(name, [])


def _by_model(objects: Sequence[Stored]) -> dict[str, list[Stored]]:
    models = defaultdict(list)
    for each in objects:
        name, _, inner = each.path.partition("/")
        if inner and is_plain_name(name) and not name.startswith(".") and not is_ignored(each.path):
            models[name].append(each)
    return dict(models)

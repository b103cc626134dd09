"""Which source each --model-repository is, and all of a worker's sources seen as one.

A new kind of source is a module with a `Source` and a `ModelArtifact` (see `base`), and an entry in `SOURCES`.
Its scheme also belongs in the message of `repository.addresses` and the help of --model-repository, and its secrets in
`inferbus.system.credentials`.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from inferbus.registry.base import Registry
from inferbus.system.errors import SetupError, quoted
from inferbus_workers.environments.variables import keep_credentials_for
from inferbus_workers.repository.addresses import read_address, scheme_of, unknown_address
from inferbus_workers.sources.base import CopyOf, ModelArtifact, Source
from inferbus_workers.sources.bucket import BucketSource
from inferbus_workers.sources.bucket_client import BucketClient
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.folder import FolderSource

if TYPE_CHECKING:
    from inferbus.bus.base import ContentStore
    from inferbus_workers.sources.fleet import FleetSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceOptions:
    repositories: Sequence[str]
    cache: ModelCache
    cloud_identity: bool = False
    content: "ContentStore | None" = None  # only a cluster has one


def _folder(repository: str, _: SourceOptions) -> Source:
    return FolderSource(Path(repository).absolute())


def _bucket(repository: str, options: SourceOptions) -> Source:
    return BucketSource(BucketClient(read_address(repository), options.cloud_identity), options.cache)


# By URL scheme.
SOURCES: dict[str, Callable[[str, SourceOptions], Source]] = {"": _folder, "s3": _bucket, "gs": _bucket, "as": _bucket}


def open_source(repository: str, options: SourceOptions) -> Source:
    if (scheme := scheme_of(repository)) not in SOURCES:
        raise unknown_address(repository)
    return SOURCES[scheme](repository, options)


class Sources:
    def __init__(
        self, options: SourceOptions, worker_id: str, registry: Registry, copy_of: CopyOf, announce: Callable[[], None]
    ) -> None:
        self.artifacts: Mapping[str, ModelArtifact] = {}  # one of the fleet's hides a local one of its name
        self.own: Mapping[str, ModelArtifact] = {}  # the repositories'
        self.on_change: list[Callable[[], None]] = []  # of `artifacts`; a folder's stays the same when its files change
        self.fleet: FleetSource | None = None
        keep_credentials_for(options.repositories)
        self._found: dict[Source, Mapping[str, ModelArtifact]] = {
            open_source(each, options): {} for each in options.repositories
        }
        self._scanning = asyncio.Lock()
        self._problems: dict[Source, str] = {}
        if options.content is not None:
            from inferbus_workers.sources import fleet  # `serve` starts sooner without it

            places, content, cache = [source.where for source in self._found], options.content, options.cache
            self.fleet = fleet.FleetSource(
                worker_id, places, registry, content, cache, options.cloud_identity, copy_of, announce
            )
            self.fleet.on_change.append(self._merge)

    async def start(self) -> None:
        for source in self._found:
            await self._scan(source)
        self._merge()

    async def refresh(self, buckets: bool = True) -> None:
        async with self._scanning:  # or an older reading could land last
            for source in [source for source in self._found if buckets or not source.remote]:
                try:
                    await self._scan(source)
                    self._problems.pop(source, None)
                except SetupError as error:  # a repository that cannot be read is no reason to unload anything
                    if str(error) != self._problems.get(source):
                        log.error("%s; its models stay as they are", error)
                    self._problems[source] = str(error)
            self._merge()

    async def _scan(self, source: Source) -> None:
        artifacts = await source.scan()
        for other, found in self._found.items():
            if other is not source and (twice := found.keys() & artifacts.keys()):
                raise SetupError(f"model {quoted(min(twice))} is in both {other.where} and {source.where}; keep one")
        self._found[source] = artifacts
        self.own = {name: artifact for found in self._found.values() for name, artifact in found.items()}

    def _merge(self) -> None:
        if (artifacts := {**self.own, **(self.fleet.artifacts if self.fleet else {})}) != self.artifacts:
            self.artifacts = artifacts
            for callback in self.on_change:
                callback()

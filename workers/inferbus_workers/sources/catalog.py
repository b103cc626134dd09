"""All of a worker's sources, seen as one."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from inferbus.registry.base import Registry
from inferbus.system.errors import SetupError, quoted
from inferbus_workers.environments.variables import keep_credentials_for
from inferbus_workers.repository.addresses import is_bucket, read_address
from inferbus_workers.sources.base import ModelArtifact, Source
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


class Sources:
    def __init__(self, options: SourceOptions) -> None:
        self.artifacts: Mapping[str, ModelArtifact] = {}  # the fleet's win
        self.own: Mapping[str, ModelArtifact] = {}  # the repositories'
        self.on_change: list[Callable[[], None]] = []  # `offers` has; a folder's offer outlasts changes to its files
        self._options = options
        keep_credentials_for(options.repositories)
        self._fleet: FleetSource | None = None
        self._found: dict[Source, Mapping[str, ModelArtifact]] = {self._open(each): {} for each in options.repositories}
        self._scanning = asyncio.Lock()
        self._problems: dict[Source, str] = {}

    def join_fleet(self, worker_id: str, registry: Registry, tell: Callable[[], None]) -> "FleetSource | None":
        if self._options.content is not None:
            from inferbus_workers.sources.fleet import FleetSource  # `serve` starts without NATS's library

            places, options = [source.where for source in self._found], self._options
            content, cache = self._options.content, options.cache
            self._fleet = FleetSource(worker_id, places, registry, content, cache, options.cloud_identity, tell)
            self._fleet.on_change.append(self._merge)
        return self._fleet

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

    def _open(self, repository: str) -> Source:
        if not is_bucket(repository):
            return FolderSource(Path(repository).absolute())
        return BucketSource(BucketClient(read_address(repository), self._options.cloud_identity), self._options.cache)

    async def _scan(self, source: Source) -> None:
        artifacts = await source.scan()
        for other, found in self._found.items():
            if other is not source and (twice := found.keys() & artifacts.keys()):
                raise SetupError(f"model {quoted(min(twice))} is in both {other.where} and {source.where}; keep one")
        self._found[source] = artifacts
        self.own = {name: artifact for found in self._found.values() for name, artifact in found.items()}

    def _merge(self) -> None:
        if (artifacts := {**self.own, **(self._fleet.artifacts if self._fleet else {})}) != self.artifacts:
            self.artifacts = artifacts
            for callback in self.on_change:
                callback()

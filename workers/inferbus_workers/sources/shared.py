"""The models that other workers have in their repositories, for a worker that has none."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Collection, Mapping

from inferbus.bus.base import ContentStore
from inferbus.registry.base import Registry
from inferbus.registry.fleet_records import Answer, Ask, FleetRecord, Share, Taken
from inferbus.registry.records import WorkerRecord
from inferbus.system.errors import Code, InferError, LoadError, SetupError, quoted
from inferbus_workers.repository.addresses import is_bucket, read_address
from inferbus_workers.sources.base import Checkout
from inferbus_workers.sources.bucket import BucketArtifact, list_model
from inferbus_workers.sources.bucket_client import BucketClient
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.manifest import File, Manifest, is_plain_name, read_manifest
from inferbus_workers.sources.remote import RemoteArtifact
from inferbus_workers.sources.transfer import pieces_of

log = logging.getLogger(__name__)

BUCKET_PATIENCE_S = 10
BUCKET_RETRY_S = 300
_POLL_S = 0.02


class SharedModels:
    def __init__(
        self,
        record: FleetRecord,
        registry: Registry,
        content: ContentStore,
        cache: ModelCache,
        cloud_identity: bool,
        tell: Callable[[], None],
    ) -> None:
        self.artifacts: Mapping[str, SharedArtifact] = {}
        self.content, self.cache = content, cache
        self._record, self._registry, self._tell = record, registry, tell
        self._cloud_identity = cloud_identity
        self._clients: dict[str, BucketClient] = {}
        self._unreachable: set[str] = set()

    @property
    def owners(self) -> list[WorkerRecord]:
        return [worker for worker in self._registry.catalog.workers if worker.fleet and worker.fleet.repositories]

    @property
    def takes_orders(self) -> bool:
        """Whether the owners do, or did before they went."""
        workers = self.owners or [each for each in self._registry.catalog.workers if each.fleet and each.fleet.taken]
        return any(worker.takes_orders for worker in workers)

    def update(self) -> None:
        """A model outlasts the worker that shared it, until one with the same repository turns out to lack it."""
        holders: dict[str, dict[str, Taken]] = {}
        listed = set()
        for worker in sorted(self.owners, key=lambda worker: worker.id):
            if worker.fleet and worker.fleet.shares is not None:
                listed.update(worker.fleet.repositories)
                for name, share in worker.fleet.shares.items():
                    holders.setdefault(name, {})[worker.id] = Taken(share=share, owner=worker.id, host=worker.host)
        artifacts = {
            name: artifact for name, artifact in self.artifacts.items() if artifact.share.repository not in listed
        }
        for name, choices in holders.items():
            known = self.artifacts.get(name)
            taken = choices.get(known.owner if known else "") or next(iter(choices.values()))
            unchanged = known and (known.owner, known.share) == (taken.owner, taken.share)
            artifacts[name] = known if known and unchanged else SharedArtifact(name, taken, self)
        for name, taken in self._taken_by_all():
            if name not in artifacts and taken.share.repository not in listed:
                artifacts[name] = SharedArtifact(name, taken.model_copy(deep=True), self)
        artifacts = {
            name: artifact for name, artifact in artifacts.items() if is_plain_name(name) and not name.startswith(".")
        }
        if artifacts != self.artifacts:
            self.artifacts, self._record.taken = (
                artifacts,
                {name: artifact.taken for name, artifact in artifacts.items()},
            )
            self._tell()

    async def answer_to(self, ask: Ask, taken: Taken) -> Answer:
        """The owner's; or, if that has gone, one that it gave to any bare worker."""
        answer = None
        if not any(worker.id == ask.owner for worker in self.owners):
            alike = [x for name, x in self._taken_by_all() if name == ask.model and x.share.stamp == taken.share.stamp]
            given = (pair for each in (taken, *alike) for pair in each.answers)
            answer = next((answer for asked, answer in given if _covers(asked, ask.versions, ask.outline)), None)
        answer = answer or await self.ask(ask)
        taken.answers = [*(pair for pair in taken.answers if pair[0] != ask), (ask, answer)]
        self._tell()
        return answer

    async def ask(self, ask: Ask) -> Answer:
        self._record.asks[key := secrets.token_hex(8)] = ask
        self._tell()
        try:
            while owner := next((worker.fleet for worker in self.owners if worker.id == ask.owner), None):
                if (answer := owner.answers.get(key)) and answer.problem:
                    raise InferError(Code.UNAVAILABLE, answer.problem)
                if answer:
                    return answer
                await asyncio.sleep(_POLL_S)
            raise InferError(Code.UNAVAILABLE, "that worker has gone; start it again, or push the model")
        finally:
            del self._record.asks[key]
            self._tell()

    async def rescan(self, name: str) -> None:
        """Returns once the artifact is as the owner's repository has it now."""
        if name in self.artifacts:
            with contextlib.suppress(InferError):
                await self.ask(Ask(owner=self.artifacts[name].owner, model=name, outline=True, rescan=True))

    async def in_bucket(self, name: str, share: Share) -> BucketArtifact | None:
        """The same model, if this worker can read it where its owner does."""
        if not is_bucket(share.repository) or share.repository in self._unreachable:
            return None
        try:
            if share.repository not in self._clients:
                self._clients[share.repository] = BucketClient(read_address(share.repository), self._cloud_identity)
            async with asyncio.timeout(BUCKET_PATIENCE_S):
                objects = await list_model(self._clients[share.repository], name)
        except (SetupError, InferError, TimeoutError) as error:
            if share.repository not in self._unreachable:
                log.info("fetching the models of %s through NATS: %s", share.repository, str(error) or "no answer")
                self._unreachable.add(share.repository)
                asyncio.get_running_loop().call_later(BUCKET_RETRY_S, self._unreachable.discard, share.repository)
            return None
        artifact = BucketArtifact(name, objects, self._clients[share.repository], self.cache)
        return artifact if await artifact.stamp() == share.stamp else None

    def _taken_by_all(self) -> list[tuple[str, Taken]]:
        workers = sorted(self._registry.catalog.workers, key=lambda worker: worker.id)
        return [item for worker in workers if worker.fleet for item in worker.fleet.taken.items()]


class SharedArtifact(RemoteArtifact):
    def __init__(self, name: str, taken: Taken, source: SharedModels) -> None:
        share = taken.share
        where = f"{share.repository}/{name} of the worker on {quoted(taken.host)}"
        super().__init__(name, where, share.size, share.stamp, source.cache)
        self.taken, self.owner, self.share = taken, taken.owner, share
        self.asked_stamp = share.asked_stamp
        self._source = source
        self._manifests: dict[Ask, Manifest] = {}
        self._stamps: dict[int, int] = {}
        self._direct: BucketArtifact | None = None
        self._tried_bucket = False
        self._trying = asyncio.Lock()

    async def stamp(self, version: int | None = None) -> int:
        if version is None:
            return self.share.stamp
        if direct := await self._bucket():
            return await direct.stamp(version)
        if not self._stamps:
            await self.outline()
        return self._stamps.get(version, 0)

    async def outline(self) -> Checkout:
        if direct := await self._bucket():
            with contextlib.suppress(LoadError):
                return await direct.outline()
            self._direct = None
        return await super().outline()

    async def fetch(self, versions: Collection[int] | None = None) -> Checkout:
        if direct := await self._bucket():
            with contextlib.suppress(LoadError):  # it may be allowed to list, but not to read
                return await direct.fetch(versions)
            self._direct = None
        if any(not ask.outline for ask in self._manifests):
            with contextlib.suppress(LoadError):  # what it was told of may have been collected since
                return await super().fetch(versions)
        return await super().fetch(versions)

    async def _bucket(self) -> BucketArtifact | None:
        async with self._trying:
            if not self._tried_bucket:
                self._direct, self._tried_bucket = await self._source.in_bucket(self.name, self.share), True
        return self._direct

    async def _manifest(self, versions: Collection[int] | None = None, outline: bool = False) -> Manifest:
        for ask, manifest in self._manifests.items():
            if _covers(ask, versions, outline):
                return manifest
        numbers = None if versions is None else tuple(versions)
        stamp = self._stamps.get(numbers[0], 0) if numbers and len(numbers) == 1 else 0
        owner = self._source.artifacts.get(self.name, self).owner  # a cold version may outlive the first
        ask = Ask(owner=owner, model=self.name, outline=outline, versions=numbers, stamp=stamp)
        answer = await self._source.answer_to(ask, self.taken)
        self._stamps = answer.stamps or self._stamps
        manifest = self._manifests[ask] = read_manifest(await self._source.content.get(answer.manifest))
        return manifest

    def _read(self, file: File) -> AsyncIterator[bytes]:
        return pieces_of(self._source.content, file)

    def _note_failure(self, error: InferError) -> str:
        self._manifests.clear()  # asked again, the owner replaces whatever NATS has lost
        return ""


def _covers(ask: Ask, versions: Collection[int] | None, outline: bool) -> bool:
    return ask.outline == outline and (
        ask.versions is None or (versions is not None and {*versions} <= {*ask.versions})
    )

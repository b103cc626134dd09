"""Lets workers without a repository have this one's models. Until one asks, nothing is read or sent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping

from inferbus.bus.base import ContentStore
from inferbus.registry import orders
from inferbus.registry.base import LEASE_S, Registry
from inferbus.registry.fleet_records import Answer, Ask, FleetRecord, Share
from inferbus.system import tasks
from inferbus.system.errors import InferError, LoadError
from inferbus_workers.repository.folders import layout_of
from inferbus_workers.sources.base import SETTLE_S, CopyOf, ModelArtifact
from inferbus_workers.sources.copying import drop_broken_links
from inferbus_workers.sources.folder import FolderArtifact
from inferbus_workers.sources.manifest import File, describe
from inferbus_workers.sources.pushed import collect
from inferbus_workers.sources.transfer import STORE_TURN, upload

COLLECT_AFTER_S = 30  # without an ask
RETRY_S = 1


class Sharer:
    def __init__(
        self,
        worker_id: str,
        record: FleetRecord,
        registry: Registry,
        content: ContentStore,
        copy_of: CopyOf,
        tell: Callable[[], None],
    ) -> None:
        self._id, self._record, self._tell = worker_id, record, tell
        self._registry, self._content = registry, content
        self._artifacts: dict[str, tuple[ModelArtifact, bool]] = {}
        self._sent: dict[str, dict[File, File]] = {}  # by model, so that the next bare worker costs no reading
        self._listing = asyncio.Lock()
        self._left_garbage = True  # an earlier worker may have
        self.wake = asyncio.Event()
        self._copy_of = copy_of

    @property
    def names(self) -> set[str]:
        return set(self._artifacts)

    async def share(self, artifacts: Mapping[str, tuple[ModelArtifact, bool] | None], asked: bool) -> None:
        """The fleet should have these as they are now, each with whether it loads unasked; or no longer have them."""
        async with self._listing:
            self._artifacts = {name: each for name, each in {**self._artifacts, **artifacts}.items() if each}
            if self._record.shares is not None:
                await self._list(set(artifacts), asked)

    async def run(self, rescan: Callable[[str], Awaitable[None]]) -> None:
        """`rescan` leads to a call of `share` for that model."""
        while True:
            due = self._left_garbage and self._record.published
            try:
                if await tasks.wait_for(self.wake, COLLECT_AFTER_S):
                    self.wake.clear()
                    await self._attend(rescan)
                elif due:
                    await collect(self._registry, self._content)
                    self._left_garbage = False
            except InferError:  # the registry reports its own outages
                await asyncio.sleep(RETRY_S)
                self.wake.set()

    async def _attend(self, rescan: Callable[[str], Awaitable[None]]) -> None:
        bare = [each.fleet for each in self._registry.catalog.workers if each.fleet and not each.fleet.repositories]
        if bare and self._record.shares is None:
            async with self._listing:
                await self._list(set(self._artifacts), asked=True)
        asks = {key: ask for record in bare for key, ask in record.asks.items() if ask.owner == self._id}
        self._record.answers = {key: answer for key, answer in self._record.answers.items() if key in asks}
        if not (unanswered := [key for key in asks if key not in self._record.answers]):
            return
        for name in {asks[key].model for key in unanswered if asks[key].rescan}:
            await rescan(name)
        async with orders.turn(self._registry, STORE_TURN):
            for key in sorted(unanswered, key=lambda key: not asks[key].outline):
                self._record.answers[key] = await self._answer(asks[key])
                self._tell()
            await tasks.poll_until(self._is_announced, LEASE_S)

    def _is_announced(self) -> bool:
        records = (worker.fleet for worker in self._registry.catalog.workers if worker.id == self._id)
        return any(record and record.published == self._record.published for record in records)

    async def _list(self, names: set[str], asked: bool) -> None:
        shares = dict(self._record.shares or {})
        for name in names:
            earlier = shares.pop(name, None)
            if name in self._artifacts:
                artifact, load = self._artifacts[name]
                stamp, size = await artifact.stamp(), await artifact.size()
                keeps = earlier and not asked and isinstance(artifact, FolderArtifact)
                shares[name] = Share(
                    repository=artifact.where.rpartition("/")[0],
                    stamp=stamp,
                    size=size,
                    load=load,
                    asked_stamp=earlier.asked_stamp if earlier and keeps else stamp,
                )
            if earlier != shares.get(name) and name in self._record.published:
                del self._record.published[name]
                self._sent.pop(name, None)
                self._left_garbage = True
        self._record.shares = shares
        self._tell()

    async def _answer(self, ask: Ask) -> Answer:
        def wanted(file: File) -> bool:
            return file.in_outline if ask.outline else file.needed_for(ask.versions)

        try:
            if ask.model not in self._artifacts:
                raise LoadError("it has left the repository")
            artifact = self._artifacts[ask.model][0]
            if ask.stamp and ask.versions and await artifact.stamp(ask.versions[0]) != ask.stamp:
                if (copy := self._copy_of(ask.model, ask.stamp)) is None:
                    raise LoadError("its files have changed since the load began; load the model again")
                await asyncio.to_thread(drop_broken_links, copy)
                artifact = FolderArtifact(ask.model, copy)
            checkout = await (artifact.outline() if ask.outline else artifact.fetch(ask.versions))
            listing = await asyncio.to_thread(describe, checkout.folder)
            with contextlib.suppress(KeyError):
                if await artifact.stamp() != (self._record.shares or {})[ask.model].stamp:
                    await asyncio.sleep(SETTLE_S)  # a copy may be under way, which `upload` then notices
            sent = self._sent.setdefault(ask.model, {})
            digest = await upload(self._content, checkout.folder, listing, wanted, sent_before=sent)
            stamps = {x: await artifact.stamp(x) for x in layout_of(checkout.folder).versions if ask.outline}
        except (LoadError, InferError) as error:
            return Answer(problem=str(error))
        self._record.published[ask.model] = sorted({*self._record.published.get(ask.model, ()), digest})
        return Answer(manifest=digest, stamps=stamps)

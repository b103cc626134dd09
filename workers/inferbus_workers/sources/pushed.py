"""The models that have been pushed to the fleet.

NATS keeps their index, and the registry a copy that workers follow. A push is first a trial, in the registry only,
which enters the index once every worker has loaded it.
"""

import contextlib
import logging
from collections.abc import AsyncIterator, Collection, Mapping
from datetime import datetime
from typing import Literal

import pydantic
from pydantic import BaseModel, field_validator

from inferbus.bus.base import ContentStore
from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.system.errors import Code, InferError, LoadError, quoted
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.manifest import (
    Digest,
    File,
    Manifest,
    fingerprint,
    first_problem,
    is_plain_name,
    read_manifest,
)
from inferbus_workers.sources.remote import RemoteArtifact
from inferbus_workers.sources.transfer import STORE_TURN, pieces_of

log = logging.getLogger(__name__)

INDEX, TRIAL = orders.PUSHED, orders.PUSH_TRIAL
PUSH_TURN = "push"  # held by whoever changes either


class Entry(BaseModel, frozen=True):
    manifest: Digest
    size: int
    pushed_at: str


class Index(BaseModel):
    format: Literal[1] = 1
    revision: str = ""
    models: dict[str, Entry] = {}

    @field_validator("models")
    @classmethod
    def _check_names(cls, models: dict[str, Entry]) -> dict[str, Entry]:
        for name in models:
            if name.startswith(".") or not is_plain_name(name):
                raise ValueError(f"{quoted(name)} is not a model's name")
        return models


def read_index(text: str) -> Index:
    try:
        return Index.model_validate_json(text or "{}")
    except pydantic.ValidationError as error:
        message = f"cannot read the index of pushed models ({first_problem(error)}); is a newer inferbus in the fleet?"
        raise InferError(Code.INTERNAL, message) from None


def state_of(registry: Registry) -> str:
    """Changes with every step of a push or a removal."""
    return fingerprint(registry.catalog.orders.get(INDEX), registry.catalog.orders.get(TRIAL))[:16]


async def restore(registry: Registry, content: ContentStore) -> Index:
    """Within the push turn: clear what a killed push has left, and give the registry the index if it has lost it."""
    stored = await content.read_index()
    await registry.refresh()
    if stored and stored != registry.catalog.orders.get(INDEX):
        await registry.put_order(INDEX, stored)
    if TRIAL in registry.catalog.orders:
        await registry.put_order(TRIAL, None)
    return read_index(registry.catalog.orders.get(INDEX, ""))


async def collect(registry: Registry, content: ContentStore) -> None:
    """Remove from the store whatever no pushed or shared model refers to."""
    async with orders.turn(registry, STORE_TURN):
        await registry.refresh()
        catalog = registry.catalog
        texts = catalog.orders.get(INDEX, ""), catalog.orders.get(TRIAL, ""), await content.read_index()
        manifests = {entry.manifest for text in texts for entry in read_index(text).models.values()}
        for record in filter(None, (worker.fleet for worker in catalog.workers)):
            manifests.update(*record.published.values())
            manifests.update(answer.manifest for taken in record.taken.values() for _, answer in taken.answers)
        kept = set(manifests)
        for digest in manifests:
            try:
                kept.update(*(file.pieces for file in read_manifest(await content.get(digest)).files))
            except LoadError:  # a newer release's, whose pieces cannot be told from garbage
                return
            except InferError as error:
                if error.code is not Code.NOT_FOUND:
                    raise
        await content.keep_only(kept)


class PushedArtifact(RemoteArtifact):
    def __init__(self, name: str, entry: Entry, content: ContentStore, cache: ModelCache) -> None:
        pushed_at = 0.0
        with contextlib.suppress(ValueError):
            pushed_at = datetime.fromisoformat(entry.pushed_at).timestamp()
        super().__init__(
            name, f"pushed model {quoted(name)}", entry.size, int(entry.manifest[:13], 16), cache, pushed_at
        )
        self.digest = entry.manifest
        self._content = content
        self._known: Manifest | None = None

    async def _manifest(self, versions: Collection[int] | None = None, outline: bool = False) -> Manifest:
        self._known = self._known or read_manifest(await self._content.get(self.digest))
        return self._known

    def _read(self, file: File) -> AsyncIterator[bytes]:
        return pieces_of(self._content, file)

    def _note_failure(self, error: InferError) -> str:
        return "; push the model again" if error.code is Code.NOT_FOUND else ""


class PushedModels:
    def __init__(self, registry: Registry, content: ContentStore, cache: ModelCache) -> None:
        self.artifacts: Mapping[str, PushedArtifact] = {}
        self.trial = Index()
        self.state = ""
        self._registry, self._content, self._cache = registry, content, cache
        self._texts: list[str] = []

    def update(self) -> None:
        texts = [self._registry.catalog.orders.get(key, "") for key in (INDEX, TRIAL)]
        if texts == self._texts:
            return
        self._texts, self.state = texts, state_of(self._registry)
        try:
            index, self.trial = map(read_index, texts)
        except InferError as error:
            log.error("%s; the models stay as they are", error)
            return
        entries = index.models | self.trial.models
        same = {name: x for name, x in self.artifacts.items() if name in entries and entries[name].manifest == x.digest}
        self.artifacts = {
            name: same.get(name) or PushedArtifact(name, entry, self._content, self._cache)
            for name, entry in entries.items()
        }

    async def recover(self) -> None:
        """After everything was down, only NATS may know what was pushed."""
        await self._registry.refresh()
        if (stored := await self._content.read_index()) and stored != self._registry.catalog.orders.get(INDEX):
            async with orders.turn(self._registry, PUSH_TURN):
                await restore(self._registry, self._content)
        await self.end_abandoned_trial()
        for key in (INDEX, TRIAL):  # one that cannot be read might name any model
            read_index(self._registry.catalog.orders.get(key, ""))

    async def end_abandoned_trial(self) -> None:
        with contextlib.suppress(InferError):
            if TRIAL in self._registry.catalog.orders and await orders.is_free(self._registry, PUSH_TURN):
                async with orders.turn(self._registry, PUSH_TURN):
                    await restore(self._registry, self._content)

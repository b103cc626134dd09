"""One model in a worker: its loaded versions, its place on the queue, and its record in the registry."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from inferbus.bus.base import Bus, Consumer, Delivery
from inferbus.config.as_json import config_to_json
from inferbus.errors import Code, InferError, quoted
from inferbus.messages import Reply
from inferbus.registry.records import ModelRecord, State, VersionRecord
from inferbus_workers.version import ServedVersion


class Model:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.wanted = False
        self.expected_versions: Sequence[int] = ()
        self.versions: dict[int, ServedVersion] = {}
        self.depth = 0  # an ensemble is one deeper than its deepest step
        self._state = State.LOADING
        self._reason = ""
        self._latest: ServedVersion | None = None
        self._loaded_records: dict[int, VersionRecord] = {}
        self._consumer: Consumer | None = None

    def find_version(self, number: int | None) -> ServedVersion | None:
        return self._latest if number is None else self.versions.get(number)

    async def serve(self, versions: Sequence[ServedVersion], bus: Bus) -> None:
        self.versions = {version.number: version for version in versions}
        self._latest = self.versions[max(self.versions)]
        self._loaded_records = {
            version.number: VersionRecord(
                state=State.READY, config=config_to_json(version.config), labels=version.labels
            )
            for version in versions
        }
        self._consumer = await bus.consume(self.name, sum(version.window for version in versions), self._deliver)
        self._state = State.READY

    def give_up(self, reason: str) -> None:
        self._state, self._reason = State.UNAVAILABLE, reason

    def begin_unloading(self) -> None:
        if self._state is State.READY:
            self._state = State.UNLOADING

    async def drain(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            await consumer.drain()

    async def stop(self) -> None:
        await asyncio.gather(*(version.stop() for version in self.versions.values()))

    def record(self) -> ModelRecord:
        if not self.wanted:
            return ModelRecord()
        return ModelRecord(
            wanted=True,
            pulling=self._state is State.READY,
            reason=self._reason,
            versions={number: self._version_record(number) for number in self.expected_versions},
        )

    def _version_record(self, number: int) -> VersionRecord:
        if self._state not in (State.READY, State.UNLOADING):
            return VersionRecord(state=self._state, reason=self._reason)
        trouble = self.versions[number].trouble
        state = State.LOADING if trouble else self._state
        return self._loaded_records[number].model_copy(update={"state": state, "reason": trouble})

    def _deliver(self, delivery: Delivery) -> None:
        number = delivery.request.version
        if version := self._latest if number is None else self.versions.get(number):
            version.submit(delivery)
        else:
            message = f"model {quoted(self.name)} has no version {number} loaded; it serves {sorted(self.versions)}"
            delivery.respond(Reply.failure(InferError(Code.NOT_FOUND, message)))

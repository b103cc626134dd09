"""Samples a version's answered requests, and once a second adds them to what the fleet has seen."""

import asyncio
import logging
import random
import time
from collections.abc import Iterable, Sequence

from inferbus.protocol.messages import Request
from inferbus.protocol.protos import Message
from inferbus.protocol.tensors import Tensor
from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.registry.drift import MAX_VERSIONS, ModelDrift, VersionDrift, key_of, read_drift, write_drift
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus_workers.parameters.drift import DriftPolicy
from inferbus_workers.telemetry.drift.excerpts import Excerpt, excerpts
from inferbus_workers.telemetry.drift.features import features_of
from inferbus_workers.telemetry.drift.history import History, Sample

log = logging.getLogger(__name__)

REPORT_EVERY_S = 1
MAX_SAMPLES = 100  # between two reports


class DriftMonitor:
    def __init__(self, registry: Registry, model: str, version: int, config: Message, policy: DriftPolicy) -> None:
        self._registry, self._model, self._version, self._policy = registry, model, version, policy
        self._is_batched = config.max_batch_size > 0
        sides = (("input", config.input), ("output", config.output))
        self._fixed = {(side, each.name): -1 not in each.dims for side, declared in sides for each in declared}
        self._chance = random.Random()
        self._taken: list[tuple[int, list[Excerpt]]] = []
        self._reporting = False
        self._copy = b""  # of the history, to put back into a registry that has been wiped

    def offer(self, request: Request, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Call it before the reply goes, after which the inputs' memory may be used again."""
        if self._chance.random() >= self._policy.share or len(self._taken) >= MAX_SAMPLES or request.background:
            return
        place = self._chance.random()
        try:
            parts = [
                *excerpts("input", inputs, self._is_batched, place),
                *excerpts("output", outputs, self._is_batched, place),
            ]
        except ValueError:  # a size that does not fit its type is for others to refuse
            return
        self._taken.append((time.time_ns(), parts))
        if not self._reporting:
            self._reporting = True
            tasks.spawn(self._report_while_busy())

    async def _report_while_busy(self) -> None:
        try:
            while self._taken:
                await asyncio.sleep(REPORT_EVERY_S)
                taken, self._taken = self._taken, []
                try:
                    await self._report(await asyncio.to_thread(self._samples_of, taken))
                except InferError as error:
                    log.debug("drift samples are dropped: %s", error)
        finally:
            self._reporting = False

    def _samples_of(self, taken: Iterable[tuple[int, list[Excerpt]]]) -> list[tuple[int, Sample]]:
        return [(at_ns, self._sample_of(parts)) for at_ns, parts in taken]

    def _sample_of(self, parts: Iterable[Excerpt]) -> Sample:
        return {
            (part.side, part.name, name): value
            for part in parts
            if (is_fixed := self._fixed.get((part.side, part.name))) is not None
            for name, value in features_of(part, is_fixed, self._chance).items()
        }

    async def _report(self, samples: list[tuple[int, Sample]]) -> None:
        registry, model, key = self._registry, self._model, key_of(self._model, self._version)
        async with orders.turn(registry, key_of(model)):
            drift, stored = await read_drift(registry, model), await registry.read_files(key) or self._copy
            history = History.unpack(bytes(stored))
            drift = drift or ModelDrift(since_ns=history.since_ns if history else 0)
            if history is None or history.since_ns != drift.since_ns:
                history = History(1, drift.since_ns)
            fresh = [sample for at_ns, sample in samples if at_ns >= drift.since_ns]
            self._copy, drift.versions[self._version] = await asyncio.to_thread(self._merge, history, fresh)
            await registry.put_files(key, self._copy)
            by_age = sorted(drift.versions, key=lambda number: drift.versions[number].updated_ns)
            for number in by_age[:-MAX_VERSIONS]:
                del drift.versions[number]
                await registry.put_files(key_of(model, number), b"")
            await write_drift(registry, model, drift)

    def _merge(self, history: History, samples: Iterable[Sample]) -> tuple[bytes, VersionDrift]:
        history.add(samples, self._policy.window)
        return history.pack(), history.findings(self._policy.window)

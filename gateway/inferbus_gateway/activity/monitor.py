"""Reads the fleet's counters now and then, so that the first look at a gateway already has a past to go by."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Literal, TypedDict

from inferbus.protocol import counters
from inferbus.registry.records import WAITING, Counter
from inferbus.system.errors import InferError
from inferbus_gateway.access.identity import Identity
from inferbus_gateway.activity.findings import Finding, Subject, findings
from inferbus_gateway.activity.measures import READ_EVERY_S, Activity, Reading, Window, measure
from inferbus_gateway.core.service import Service

FORMAT: Literal[1] = 1


class Total(TypedDict):
    """Since counting began. The difference between two answers gives a rate and a mean."""

    answered: int
    ms: float


@dataclass(frozen=True, kw_only=True)
class VersionActivity(Activity):
    """What a version did in the last `secs`. Percentiles are estimated from bins that double."""

    platform: str
    max_batch_size: int
    waiting_in_workers: int
    total: Total


class FleetActivity(TypedDict):
    """`clock_secs` is the gateway's own clock, and is only for comparing two answers."""

    format: Literal[1]
    clock_secs: float
    versions: list[VersionActivity]
    findings: list[Finding]


class ActivityMonitor:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._window = Window()

    async def keep_reading(self) -> None:
        while True:
            with contextlib.suppress(InferError):  # the window is longer until the registry is back
                self._window.keep(await self._read())
            await asyncio.sleep(READ_EVERY_S)

    async def report(self, identity: Identity) -> FleetActivity:
        now, models = await self._read(), self._service.registry.catalog.models
        subjects = [
            Subject(measure(*key, now.configs[key], recent), now.configs[key], key[1] == models[key[0]].default)
            for key, recent in sorted(self._window.until(now).items())
            if identity.sees(key[0])
        ]
        return {
            "format": FORMAT,
            "clock_secs": now.at_s,
            "versions": [_describe(subject, now) for subject in subjects],
            "findings": findings(subjects),
        }

    async def _read(self) -> Reading:
        registry = self._service.registry
        counts, models = await registry.counts(), registry.catalog.models
        configs = {
            (name, n): models[name].versions[n].config for name, n in self._service.descriptions.served_versions()
        }
        return Reading(time.monotonic(), counts, configs)


def _describe(subject: Subject, now: Reading) -> VersionActivity:
    seen, config, _ = subject
    names = counters.SUCCESS, counters.SUCCESS_NS, WAITING
    answered, spent_ns, waiting = (now.counts.get(Counter(seen.model, seen.version, name), 0) for name in names)
    return VersionActivity(
        **vars(seen),
        platform=config["backend"] or config["platform"],
        max_batch_size=config["max_batch_size"],
        waiting_in_workers=waiting,
        total={"answered": answered, "ms": spent_ns / 1e6},
    )

"""Reports the drift that workers have found, and how shadow versions disagree with live ones."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

from inferbus.protocol import counters
from inferbus.registry.base import Registry
from inferbus.registry.drift import ALARM_FROM, SWITCH, VersionDrift, is_watched, learn_again, read_drift
from inferbus.system.errors import invalid, quoted


class Drift(TypedDict):
    """`score` is the highest of its tensors', from 0 to 1."""

    model: str
    version: int
    state: Literal["learning", "steady", "drifted"]
    score: float | None
    updated_ms: int
    window: int
    baseline_samples: int
    recent_samples: int
    tensors: list[dict[str, Any]]


class Disagreement(TypedDict):
    compared: int
    differed: int
    top_class_differed: int
    mean_gap: float


async def drift_of_versions(
    registry: Registry, sees: Callable[[str], bool] = lambda _: True, with_medians: bool = False
) -> list[Drift]:
    """Of each loaded version that has opted in. A median is a value that some caller, of any tenant, sent or got."""
    watched = {
        name: numbers
        for name, model in registry.catalog.models.items()
        if sees(name) and (numbers := [n for n, version in model.versions.items() if is_watched(version.config)])
    }
    found = await asyncio.gather(*(read_drift(registry, name) for name in watched))
    return [
        _described(name, number, drift.versions.get(number) if drift else None, with_medians)
        for (name, numbers), drift in zip(watched.items(), found, strict=True)
        for number in numbers
    ]


async def reset_baseline(registry: Registry, name: str) -> None:
    if not any(is_watched(version.config) for version in registry.catalog.serving(name).versions.values()):
        raise invalid(f'model {quoted(name)} is not watched for drift; set its parameter {SWITCH} to "true"')
    await learn_again(registry, name)


def disagreement(gained: Mapping[str, int]) -> Disagreement | None:
    if not (compared := gained[counters.SHADOW_COMPARED]):
        return None
    return {
        "compared": compared,
        "differed": gained[counters.SHADOW_DIFFERED],
        "top_class_differed": gained[counters.SHADOW_TOP_DIFFERED],
        "mean_gap": round(gained[counters.SHADOW_GAP_PPM] / compared / 1e6, 6),
    }


def _described(model: str, version: int, drift: VersionDrift | None, with_medians: bool) -> Drift:
    drift = drift or VersionDrift(window=0, baseline_samples=0, recent_samples=0, updated_ns=0)
    for tensor in () if with_medians else drift.tensors:
        tensor.baseline = tensor.recent = None
    score = max((tensor.score for tensor in drift.tensors), default=None)
    return {
        "model": model,
        "version": version,
        "state": "learning" if score is None else "drifted" if score > ALARM_FROM else "steady",
        "score": score,
        "updated_ms": drift.updated_ns // 10**6,
        "window": drift.window,
        "baseline_samples": drift.baseline_samples,
        "recent_samples": drift.recent_samples,
        "tensors": [tensor.model_dump() for tensor in drift.tensors],
    }

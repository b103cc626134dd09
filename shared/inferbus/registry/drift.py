"""What the fleet has found about a model's drift. Workers write it; gateways show it, and ask for a new baseline."""

import time
from typing import Literal

import pydantic
from pydantic import BaseModel

from inferbus.config.parameters import SWITCHES, parameter_text
from inferbus.registry import orders
from inferbus.registry.base import Registry

SWITCH = "inferbus.drift"  # the parameter of a config
ALARM_FROM = 0.1  # the score; deploy/monitoring/alerts.yml has it too
MAX_VERSIONS = 8  # of a model, whose baselines are kept


class TensorDrift(BaseModel):
    side: Literal["input", "output"]
    tensor: str
    score: float  # of its feature that has moved most
    feature: str
    baseline: float | None = None  # that feature's medians, if it is a number
    recent: float | None = None


class VersionDrift(BaseModel):
    window: int  # how many samples make a baseline
    baseline_samples: int
    recent_samples: int
    updated_ns: int
    tensors: list[TensorDrift] = []


class ModelDrift(BaseModel):
    format: Literal[1] = 1
    since_ns: int = 0  # samples from before this no longer count
    versions: dict[int, VersionDrift] = {}


def is_watched(config: dict[str, dict[str, dict[str, str]]]) -> bool:
    return SWITCHES.get((parameter_text(config, SWITCH) or "").lower(), False)


def key_of(model: str, version: int | None = None) -> str:
    """Of a model's findings, and of the turn to change them; or of a version's samples."""
    return f"drift:{'' if version is None else version}:{model}"


async def read_drift(registry: Registry, model: str) -> ModelDrift | None:
    """One in a later format is passed over."""
    try:
        return ModelDrift.model_validate_json(bytes(await registry.read_files(key_of(model))))
    except pydantic.ValidationError:
        return None


async def write_drift(registry: Registry, model: str, drift: ModelDrift) -> None:
    await registry.put_files(key_of(model), drift.model_dump_json().encode())


async def learn_again(registry: Registry, model: str) -> None:
    async with orders.turn(registry, key_of(model)):
        old = await read_drift(registry, model) or ModelDrift()
        await write_drift(registry, model, ModelDrift(since_ns=time.time_ns()))
        for version in old.versions:
            await registry.put_files(key_of(model, version), b"")

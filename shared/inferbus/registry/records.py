"""What workers store in the registry. Readers ignore fields that they do not know."""

import enum
from typing import Any, NamedTuple

from pydantic import BaseModel

FORMAT = 1


class State(enum.StrEnum):
    """Triton's names for them."""

    LOADING = "LOADING"
    READY = "READY"
    UNLOADING = "UNLOADING"
    UNAVAILABLE = "UNAVAILABLE"


class VersionRecord(BaseModel):
    state: State
    reason: str = ""
    config: dict[str, Any] = {}  # empty until the version has loaded
    labels: dict[str, list[str]] = {}  # by output


class ModelRecord(BaseModel):
    wanted: bool = False  # the server is not ready without it
    pulling: bool = False  # requests are taken, though they may wait for a restart
    reason: str = ""  # why it did not load
    versions: dict[int, VersionRecord] = {}


class WorkerRecord(BaseModel):
    format: int = FORMAT
    id: str
    host: str
    started: bool = False  # it has tried every model that it was asked to load
    models: dict[str, ModelRecord] = {}


class Counter(NamedTuple):
    model: str
    version: int
    name: str


Counts = dict[Counter, int]

# Counters add up over all workers, past and present. These two do not.
LATEST = "last_inference_ms"  # the largest reported
WAITING = "waiting"  # the sum of what live workers last reported

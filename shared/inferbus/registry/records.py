"""What workers store in the registry. Readers ignore fields that they do not know."""

import enum
from typing import Any, Literal, NamedTuple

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
    load_s: float = 0


class ModelRecord(BaseModel):
    wanted: bool = False  # the server is not ready without it
    pulling: bool = False  # requests are taken, though they may wait for a restart
    reason: str = ""  # why it did not load
    versions: dict[int, VersionRecord] = {}


class ModelOrder(BaseModel):
    load: bool
    revision: str = ""
    placed_ns: int = 0  # only to replay orders in turn
    config: str = ""  # an override, as JSON
    has_files: bool = False  # stored under the revision
    with_dependents: bool = False


class Outcome(BaseModel):
    revision: str
    problem: str = ""
    found: bool = True  # in this worker's repository


class WorkerRecord(BaseModel):
    format: int = FORMAT
    id: str
    host: str
    started: bool = False  # it has tried every model that it was asked to load
    models: dict[str, ModelRecord] = {}
    takes_orders: bool = False
    outcomes: dict[str, Outcome] = {}  # of the latest order for each model


class CustomMetric(BaseModel, ser_json_inf_nan="strings"):
    """One series that a Python model keeps."""

    name: str
    description: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: dict[str, str]
    value: float = 0  # a histogram's sum
    bounds: list[float] = []
    counts: list[int] = []  # at or under each bound, and last in all


class Counter(NamedTuple):
    model: str
    version: int
    name: str


Counts = dict[Counter, int]

# Counters add up over all workers, past and present. These two do not.
LATEST = "last_inference_ms"  # the largest reported
WAITING = "waiting"  # the sum of what live workers last reported

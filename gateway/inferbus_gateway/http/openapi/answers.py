"""The shapes of the answers that the gateway builds as plain dicts. Tests hold real answers to them."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from inferbus.jobs import records
from inferbus.registry.records import State
from inferbus_gateway.activity.findings import Finding
from inferbus_gateway.activity.measures import Activity


class Error(Struct):
    error: str


class ServerMetadata(Struct):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(Struct):
    """A size of -1 may be any."""

    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class IndexEntry(Struct):
    name: str
    version: str | None = None
    state: State | None = None
    reason: str = ""


class Duration(Struct):
    count: int
    ns: int


class BatchStatistics(Struct):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class VersionStatistics(Struct):
    name: str
    version: str
    last_inference: int
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]
    response_stats: dict[str, Any]
    batch_stats: list[BatchStatistics]
    memory_usage: list[Any]


class Statistics(Struct):
    model_stats: list[VersionStatistics]


class Region(Struct):
    """System memory has `key` and `offset`, and CUDA memory `device_id`."""

    name: str
    byte_size: int
    key: str = ""
    offset: int = 0
    device_id: int = 0


class Jobs(Struct):
    """Ask again with `after` unless it is empty."""

    jobs: list[records.Job]
    after: str


class RowResult(Struct):
    """It has `outputs` and `model_version`, or `error` and `code`."""

    row: int
    outputs: dict[str, Any] | None = None
    model_version: int | None = None
    error: str | None = None
    code: str | None = None


class Results(Struct):
    state: records.State
    rows: int
    next: int
    results: list[RowResult]


class Worker(Struct):
    id: str
    host: str
    started: bool
    labels: dict[str, str]
    devices: list[dict[str, Any]]
    memory_bytes: int
    memory_budget_bytes: int
    loaded: list[str]
    declined: dict[str, str]


class Version(Struct):
    version: int
    state: State
    reason: str
    loaded_on: int


class Queue(Struct):
    waiting: int
    taken: int
    oldest_secs: float


class Model(Struct):
    name: str
    state: str
    default_version: int | None
    versions: list[Version]
    workers: int
    queue: Queue


class Fleet(Struct):
    format: Literal[1]
    ready: bool
    problems: list[str]
    workers: list[Worker]
    models: list[Model]


class Total(Struct):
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


class FleetActivity(Struct):
    """`clock_secs` is the gateway's own clock, and is only for comparing two answers."""

    format: Literal[1]
    clock_secs: float
    versions: list[VersionActivity]
    findings: list[Finding]


class Drift(Struct):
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


class VersionOnTrial(Struct):
    version: int
    answered: int
    failed: int
    mean_ms: float | None
    disagreement: dict[str, float] | None


class Rollout(Struct):
    model: str
    phase: Literal["held", "trying", "promoted", "rolled back"]
    stable: int
    candidate: int | None
    trial: dict[str, Any]
    reason: str
    lapses_above: int | None
    versions: list[VersionOnTrial]

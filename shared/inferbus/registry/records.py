"""What workers store in the registry. Readers ignore fields that they do not know."""

import enum
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from inferbus.registry.fleet_records import FleetRecord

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
    token: str = ""  # new with each load
    fingerprint: str = ""  # empty until the version has loaded
    callees: tuple[str, ...] = ()  # the served models that it may run
    digest: str = ""  # of its files and config, once it has loaded
    asleep: bool = False  # it loads when it is needed
    memory_bytes: int = 0
    keeps_state: bool = False
    runs_once: bool = False


class ModelRecord(BaseModel):
    wanted: bool = False  # the server is not ready without it
    pulling: bool = False  # requests are taken, though they may wait for a restart
    reason: str = ""  # why it did not load
    versions: dict[int, VersionRecord] = {}
    default: int = 0  # the version for requests that name none
    newest: int = 0  # the highest version in the repository, at the last load
    declined: str = ""  # why this host leaves the model to others
    eligible: bool = False  # for one of its replicas
    settling: bool = False  # it keeps an old version until all workers have the new one
    rollout: str = ""  # the revision that its versions were chosen for
    parked: bool = False  # no worker has it, and its requests wait for one

    @property
    def staying(self) -> bool:
        """Its worker is on the model's queue, and does not mean to leave it to others."""
        return self.pulling and not self.declined

    @property
    def awake(self) -> bool:
        return self.pulling and self.default in self.versions and not self.versions[self.default].asleep


class Parked(BaseModel):
    """What is remembered of a model, for when the fleet has scaled to zero."""

    format: Literal[1] = 1
    labels: dict[str, str]  # of a worker that served it
    model: ModelRecord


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


class DeviceRecord(BaseModel):
    kind: str  # cpu or gpu
    index: int  # as its worker's models count them
    name: str
    uuid: str = ""
    memory_total_bytes: int = 0  # 0 if the device does not say
    memory_used_bytes: int = 0  # by every program
    bytes_by_model: dict[str, int] = {}  # on a GPU


class WorkerRecord(BaseModel):
    format: int = FORMAT
    id: str
    host: str
    started: bool = False  # it has tried every model that it was asked to load
    models: dict[str, ModelRecord] = {}
    devices: list[DeviceRecord] = []
    labels: dict[str, str] = {}
    memory_budget_bytes: int = 0
    takes_orders: bool = False
    outcomes: dict[str, Outcome] = {}  # of the latest order for each model
    fleet: FleetRecord | None = None  # none under `serve`, and once it is leaving

    def may_yet_serve(self, name: str) -> bool:
        """A model that comes by a push or an order is not `wanted` until it has loaded."""
        if not self.started or (model := self.models.get(name)) is None:
            return not self.started
        return model.wanted or bool(model.declined) or any(x.state is State.LOADING for x in model.versions.values())


class CustomMetric(BaseModel, ser_json_inf_nan="strings"):
    """One series that a Python model keeps."""

    name: str
    description: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: dict[str, str]
    value: float = 0  # a histogram's sum
    bounds: list[float] = []
    counts: list[int] = []  # at or under each bound, and last in all


# Triton's, which workers report the way they do their models' own. Several workers may report the same GPU.
GPU_METRICS = {
    "nv_gpu_utilization": "Share of a GPU's time in use",
    "nv_gpu_memory_total_bytes": "A GPU's memory",
    "nv_gpu_memory_used_bytes": "A GPU's memory in use",
    "nv_gpu_power_usage": "Watts that a GPU draws",
    "nv_gpu_power_limit": "Watts that a GPU may draw",
    "nv_energy_consumption": "Joules that a GPU has used since its worker started",
}


class Counter(NamedTuple):
    model: str
    version: int
    name: str


Counts = dict[Counter, int]

# Counters add up over all workers, past and present. These two do not.
LATEST = "last_inference_ms"  # the largest reported
WAITING = "waiting"  # the sum of what live workers last reported

"""What one page of metrics is written from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from inferbus.bus.base import Depth
from inferbus.registry.records import Counts
from inferbus_gateway.fleet.drift import Drift


@dataclass(frozen=True)
class MetricsOptions:
    host: bool = True
    counter_latencies: bool = True
    histogram_latencies: bool = False
    quantiles: tuple[float, ...] = ()  # none turns the summaries off


@dataclass
class FleetReading:
    counts: Counts = field(default_factory=dict)
    custom: Sequence[str] = ()  # each worker's report
    drifts: Sequence[Drift] = ()
    depths: Mapping[str, Depth] = field(default_factory=dict)  # by model
    job_rows: Mapping[str, int] = field(default_factory=dict)  # that wait, by model

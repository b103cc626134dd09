"""One model version, as the metrics see it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

from inferbus.registry.records import VersionRecord
from inferbus_gateway.core.statistics import VersionCounts

Labels = dict[str, str]


@dataclass(frozen=True)
class Series:
    model: str
    version: int
    record: VersionRecord
    counts: VersionCounts

    @cached_property
    def labels(self) -> Labels:
        tags = self.record.config.get("metric_tags", {})
        tagged = {"_" + re.sub(r"\W", "_", tag, flags=re.ASCII): value for tag, value in tags.items()}
        return {"model": self.model, "version": str(self.version)} | tagged


def family_of(name: str, description: str, kind: str, samples: Iterable[tuple[Labels, float]] = ()) -> Metric:
    family = Metric(name, description, kind)
    for labels, value in samples:
        family.add_sample(name, labels, value)
    return family


def add_histogram(family: Metric, labels: Labels, bounds: Sequence[float], counts: Sequence[int], total: float) -> None:
    """`counts` are cumulative, and the last bound is infinity."""
    for bound, count in zip(bounds, counts, strict=True):
        # Triton writes a whole bound as 100, and a query that names it must still match.
        family.add_sample(f"{family.name}_bucket", labels | {"le": floatToGoString(bound).removesuffix(".0")}, count)  # type: ignore[no-untyped-call]
    family.add_sample(f"{family.name}_count", labels, counts[-1])
    family.add_sample(f"{family.name}_sum", labels, total)

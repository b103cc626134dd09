"""Drift from a baseline, and the disagreement of shadow versions."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from inferbus.protocol import counters
from inferbus_gateway.core.descriptions import Json
from inferbus_gateway.metrics.series import Series, family_of

_SHADOW = {
    "compared": (counters.SHADOW_COMPARED, 1, "A shadow version's answers that were compared with the live one's"),
    "differed": (counters.SHADOW_DIFFERED, 1, "Those that differed"),
    "top_class_differed": (counters.SHADOW_TOP_DIFFERED, 1, "Those whose largest value was in another place"),
    "gap": (counters.SHADOW_GAP_PPM, 1e6, "The sum of their relative differences"),
}


def drift_families(series: Sequence[Series], drifts: Sequence[Json]) -> Iterator[Metric]:
    labels = {(each.model, each.version): each.labels for each in series}
    found = [(own, drift) for drift in drifts if (own := labels.get((drift["model"], drift["version"])))]
    scores = [
        (own | {"side": each["side"], "tensor": each["tensor"]}, each["score"])
        for own, drift in found
        for each in drift["tensors"]
    ]
    yield family_of("inferbus_drift_score", "How far a tensor is from its baseline, from 0 to 1", "gauge", scores)
    sizes = [(own | {"of": of}, drift[f"{of}_samples"]) for own, drift in found for of in ("baseline", "recent")]
    yield family_of("inferbus_drift_samples", "Samples that the score rests on", "gauge", sizes)
    shadows = [each for each in series if each.counts[counters.SHADOW_COMPARED]]
    for name, (counter, unit, description) in _SHADOW.items():
        totals = [(each.labels, each.counts[counter] / unit) for each in shadows]
        yield family_of(f"inferbus_shadow_{name}_total", description, "counter", totals)

"""Latencies as summaries and histograms, for --metrics-config."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import Metric

from inferbus.protocol import counters
from inferbus_gateway.core.statistics import VersionCounts
from inferbus_gateway.metrics.series import Series, add_histogram, family_of

WINDOW_S = 60  # as in Triton, quantiles cover the recent past
_KEEP_EVERY_S = 10

_TOTALS = {"request": counters.SUCCESS_NS, "queue": counters.QUEUE_NS}


class Summaries:
    def __init__(self, quantiles: Sequence[float], now: Callable[[], float]) -> None:
        self._quantiles = quantiles
        self._now = now
        self._earlier: deque[tuple[float, dict[tuple[str, int], VersionCounts]]] = deque([(-math.inf, {})])

    def families(self, series: Sequence[Series]) -> Iterator[Metric]:
        before = self._counts_before_window(series)
        recent = [each.counts - before.get((each.model, each.version), Counter()) for each in series]
        for measure in counters.SUMMARIES:
            family = family_of(f"nv_inference_{measure}_summary_us", f"Time spent in {measure}", "summary")
            for each, counts in zip(series, recent, strict=True):
                buckets = counters.buckets(counts, measure)
                for quantile in self._quantiles:
                    family.add_sample(family.name, each.labels | {"quantile": str(quantile)}, _at(buckets, quantile))
                family.add_sample(f"{family.name}_sum", each.labels, total_ns(each.counts, measure) // 1000)
                count = sum(count for _, count in counters.buckets(each.counts, measure))
                family.add_sample(f"{family.name}_count", each.labels, count)
            yield family

    def _counts_before_window(self, series: Sequence[Series]) -> dict[tuple[str, int], VersionCounts]:
        now, earlier = self._now(), self._earlier
        while len(earlier) > 1 and earlier[1][0] <= now - WINDOW_S:
            earlier.popleft()
        if now - earlier[-1][0] >= _KEEP_EVERY_S:
            earlier.append((now, {(each.model, each.version): each.counts for each in series}))
        return earlier[0][1]


def total_ns(counts: VersionCounts, stage: str) -> int:
    return counts[_TOTALS.get(stage) or counters.phase_ns(stage)]


def first_response_family(series: Sequence[Series]) -> Metric:
    family = family_of("nv_inference_first_response_histogram_ms", "Time to a request's first response", "histogram")
    bounds = counters.FIRST_RESPONSE_BOUNDS_MS
    for each in series:
        counts = list(itertools.accumulate(each.counts[counters.first_response(bound)] for bound in bounds))
        add_histogram(family, each.labels, bounds, counts, each.counts[counters.FIRST_RESPONSE_NS] / 1e6)
    return family


def _at(buckets: Sequence[tuple[float, int]], quantile: float) -> float:
    rank, seen = quantile * sum(count for _, count in buckets), 0
    for bound, count in buckets:
        if (seen := seen + count) >= rank:
            return round(bound)
    return math.nan

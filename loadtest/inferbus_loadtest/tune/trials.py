"""How good one config is: the most that it answers within the latency limit."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from inferbus_loadtest.perf.runs import Run
from inferbus_loadtest.tune.space import Point

MAX_CONCURRENCY = 1024
FLAT = 0.05  # a gain in throughput that is not worth more callers
STEEP = 0.25  # a gain across the limit that is worth a run in between


@dataclass(frozen=True)
class Trial:
    point: Point
    limit_ms: float
    runs: Sequence[Run] = field(default_factory=list)  # by concurrency
    memory_bytes: int = 0
    problem: str = ""  # why the config cannot be used at all

    @property
    def within(self) -> list[Run]:
        return [run for run in self.runs if is_within(run, self.limit_ms)]

    @property
    def best_run(self) -> Run | None:
        """With the fewest callers that get about the most; or the quickest, if none is within the limit."""
        most = max((run.throughput for run in self.within), default=0)
        good = (run for run in self.within if run.throughput * (1 + FLAT) >= most)
        return next(good, min(self.runs, key=p99_of, default=None))

    @property
    def score(self) -> float:
        """Throughput at the limit. A config that cannot meet the limit scores its p99, negated.

        Callers come in whole numbers, so the throughput is read off the line between the runs on either side of the
        limit. Otherwise a hair's difference in latency would halve a score.
        """
        if self.problem or not self.runs:
            return -math.inf
        if not self.within:
            return -min(map(p99_of, self.runs))
        most = max(run.throughput for run in self.within)
        if pair := straddling(self.runs, self.limit_ms):
            below, above = pair
            share = (self.limit_ms - p99_of(below)) / (p99_of(above) - p99_of(below))
            most = max(most, below.throughput + share * (above.throughput - below.throughput))
        return most


def beats(score: float, other: float, margin: float) -> bool:
    return score > (other if math.isinf(other) else other + margin * abs(other))


def p99_of(run: Run) -> float:
    return math.inf if run.failed else run.latency_ms.get("p99", math.inf)


def is_within(run: Run, limit_ms: float) -> bool:
    return p99_of(run) <= limit_ms and math.isfinite(p99_of(run))


def straddling(runs: Sequence[Run], limit_ms: float) -> tuple[Run, Run] | None:
    pairs = zip(runs[-2::-1], runs[::-1], strict=False)
    return next(((a, b) for a, b in pairs if is_within(a, limit_ms) and not is_within(b, limit_ms)), None)


async def climb(run_at: Callable[[int], Awaitable[Run]], callers: int, limit_ms: float) -> list[Run]:
    """From `callers`, doubles or halves them until the limit is crossed, or more of them bring nothing."""
    runs = {callers: await run_at(callers)}
    if is_within(runs[callers], limit_ms):
        while is_within(runs[callers], limit_ms) and 2 * callers <= MAX_CONCURRENCY:
            # Two doublings, since two callers who take turns never share a batch.
            if (earlier := runs.get(callers // 4)) and runs[callers].throughput < (1 + FLAT) * earlier.throughput:
                break
            callers *= 2
            runs[callers] = await run_at(callers)
    else:
        while callers > 1 and not is_within(runs[callers], limit_ms):
            callers //= 2
            runs[callers] = await run_at(callers)
    pair = straddling([runs[each] for each in sorted(runs)], limit_ms)
    if pair and pair[1].throughput > (1 + STEEP) * pair[0].throughput:
        between = sum(run.concurrency or 0 for run in pair) // 2
        if between not in runs:
            runs[between] = await run_at(between)
    return [runs[each] for each in sorted(runs)]

"""What the metrics need of one gateway process, beside the fleet's counters. The coordinator adds these up."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

LIMITS = ("rate", "in_flight")


class ProcessStats(Struct):
    usage: dict[tuple[str, str, str], int] = {}  # by tenant, model, and "requests", "rows" or the limit that refused
    in_flight: dict[str, int] = {}  # by tenant
    wants_a_worker: bool = False


def summed(stats: Sequence[ProcessStats]) -> ProcessStats:
    usage, in_flight = Counter[tuple[str, str, str]](), Counter[str]()
    for each in stats:
        usage.update(each.usage)
        in_flight.update(each.in_flight)
    return ProcessStats(dict(usage), dict(in_flight), any(each.wants_a_worker for each in stats))

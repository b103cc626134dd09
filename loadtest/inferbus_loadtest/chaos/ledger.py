"""Adds up a run, and says which promises it broke. No I/O."""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import Any

from inferbus_loadtest.chaos.calls import Outcome
from inferbus_loadtest.chaos.faults import Fault
from inferbus_loadtest.chaos.traffic import RERUNNABLE, Entry

MAX_STALL_S = 10
_MAX_EXAMPLES = 20

Report = dict[str, Any]  # with "broken", a list of the promises that did not hold


def add_up(entries: Sequence[Entry], faults: Sequence[Fault]) -> Report:
    starts = [fault.began_at for fault in faults]
    stalls, errors, broken = dict.fromkeys(faults, 0.0), Counter[Fault](), Counter[str]()
    for entry in entries:
        fault = faults[index - 1] if (index := bisect.bisect(starts, entry.ended_at)) else None
        if fault is not None:
            stalls[fault] = max(stalls[fault], entry.ended_at - max(entry.began_at, fault.counts_from))
            errors[fault] += entry.outcome is Outcome.ERROR
        if entry.outcome is not Outcome.RIGHT and not _is_allowed(entry, fault):
            broken[f"{entry.kind}, {entry.outcome}, after {fault or 'no fault'}: {entry.detail}"] += 1
    late = [
        f"{fault}: a request stalled for {stall_s:.1f} s" for fault, stall_s in stalls.items() if stall_s > MAX_STALL_S
    ]
    counts = Counter((entry.kind, entry.outcome) for entry in entries)
    kinds = {
        kind: {each.value: counts[kind, each] for each in Outcome} for kind in sorted({kind for kind, _ in counts})
    }
    kinds["all"] = {each.value: sum(row[each] for row in kinds.values()) for each in Outcome}
    return {
        "requests": [{"kind": kind, "sent": sum(row.values()), **row} for kind, row in kinds.items()],
        "faults": [
            {"fault": str(f), "clear errors": errors[f], "longest stall, s": round(stalls[f], 1)} for f in faults
        ],
        "broken": [f"{count} x {what}" for what, count in broken.most_common(_MAX_EXAMPLES)] + late,
    }


def _is_allowed(entry: Entry, fault: Fault | None) -> bool:
    if fault is None or entry.outcome is not Outcome.ERROR:
        return False
    if entry.began_at > fault.healed_at + MAX_STALL_S:  # failing fast is no way of resuming
        return False
    return entry.kind not in RERUNNABLE or (fault.ends_gateway and entry.gateway is fault.victim)

"""The names of the counters that workers keep for each model version, and gateways report."""

import math
from collections.abc import Mapping

SUCCESS = "success"
SUCCESS_NS = "success_ns"
FAIL_NS = "fail_ns"
QUEUE_NS = "queue_ns"
ROWS = "rows"
CACHE_HIT, CACHE_MISS = "cache_hit", "cache_miss"
PHASES = ("compute_input", "compute_infer", "compute_output")
SUMMARIES = ("request", "queue", *PHASES)
FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")  # Triton's metric labels
FIRST_RESPONSE_NS = "first_response_ns"
FIRST_RESPONSE_BOUNDS_MS = (100, 500, 2000, 5000, math.inf)
REDELIVERIES, RESTARTS = "redeliveries", "restarts"
UNLIKE_SHAPES = "unlike_shapes"  # batches that left requests of another shape waiting
SHADOW_COMPARED, SHADOW_DIFFERED = "shadow:compared", "shadow:differed"  # a shadow's answers, with the live version's
SHADOW_TOP_DIFFERED, SHADOW_GAP_PPM = "shadow:top_differed", "shadow:gap_ppm"
SHADOW = (SHADOW_COMPARED, SHADOW_DIFFERED, SHADOW_TOP_DIFFERED, SHADOW_GAP_PPM)
STEP_MEASURES = ("count", "ns", "compute_ns")
# A time's bin is the bit length of its ticks, which is cheap enough for every request. Bin 6 ends at 1 ms.
TICK_NS = 15625
_BUCKET_RATIO = 1.05


def failures(reason: str) -> str:
    return f"fail:{reason}"


FAULTS = tuple(failures(reason) for reason in FAILURE_REASONS if reason != "CANCELED")  # a caller may leave


def phase_ns(phase: str) -> str:
    """Summed over requests, so a batch's time counts once for each request in it."""
    return f"{phase}_ns"


def of_batches(rows: int, measure: str) -> str:
    """`measure` is "count", or a phase."""
    return f"batch:{rows}:{measure}"


def of_step(index: int, measure: str) -> str:
    """Of an ensemble's step, counted from 0 in its config. "ns" runs from the call to its answer."""
    return f"step:{index}:{measure}"


def in_bucket(measure: str, ns: int) -> str:
    """Latencies are counted in buckets that grow by a fixed ratio, because those add up across workers."""
    return f"bucket:{measure}:{math.ceil(math.log(max(ns, 1000) / 1000, _BUCKET_RATIO))}"


def buckets(counts: Mapping[str, int], measure: str) -> list[tuple[float, int]]:
    """Each bucket's upper bound in microseconds, and its count; lowest first."""
    prefix = f"bucket:{measure}:"
    return sorted(
        (_BUCKET_RATIO ** int(name[len(prefix) :]), n) for name, n in counts.items() if name.startswith(prefix)
    )


def in_bin(stage: str, index: int) -> str:
    return f"bin:{stage}:{index}"


def bins(counts: Mapping[str, int], stage: str) -> list[tuple[float, int]]:
    """Each bin's upper bound in seconds, and its count; lowest first."""
    prefix = f"bin:{stage}:"
    return sorted(
        (TICK_NS * 2 ** int(name[len(prefix) :]) / 1e9, n) for name, n in counts.items() if name.startswith(prefix)
    )


def first_response(bound_ms: float) -> str:
    return f"first_response:{bound_ms}"


def batch_rows(name: str) -> int | None:
    """The batch size that a counter is about, if it is about one."""
    return int(name.split(":")[1]) if name.startswith("batch:") else None

"""The names of the counters that workers keep for each model version, and gateways report."""

SUCCESS = "success"
SUCCESS_NS = "success_ns"
FAIL_NS = "fail_ns"
QUEUE_NS = "queue_ns"
ROWS = "rows"
PHASES = ("compute_input", "compute_infer", "compute_output")
FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")  # Triton's metric labels


def failures(reason: str) -> str:
    return f"fail:{reason}"


def phase_ns(phase: str) -> str:
    """Summed over requests, so a batch's time counts once for each request in it."""
    return f"{phase}_ns"


def of_batches(rows: int, measure: str) -> str:
    """`measure` is "count", or a phase."""
    return f"batch:{rows}:{measure}"


def batch_rows(name: str) -> int | None:
    """The batch size that a counter is about, if it is about one."""
    return int(name.split(":")[1]) if name.startswith("batch:") else None

"""Judges a candidate version by its latest requests, beside the stable version's. No I/O."""

import math
from collections import deque

from inferbus.registry.rollouts import Trial
from inferbus.system.errors import InferError

KEPT = 500
NOTICEABLE_S = 0.025  # a smaller slowdown is within the noise of a busy host
MIN_STUCK_S = 5.0


class Arm:
    def __init__(self) -> None:
        self.failures = deque[bool](maxlen=KEPT)
        self.latencies = deque[float](maxlen=KEPT)
        self.last_error: InferError | None = None

    def note(self, failed: bool, latency_s: float) -> None:
        self.failures.append(failed)
        if not failed:
            self.latencies.append(latency_s)

    def note_failure(self, error: InferError) -> None:
        self.note(True, 0)
        self.last_error = error

    @property
    def error_percent(self) -> float:
        return 100 * sum(self.failures) / max(len(self.failures), 1)

    def percentile_s(self, percent: int) -> float:
        return sorted(self.latencies)[math.ceil(len(self.latencies) * percent / 100) - 1]


class CanaryAnalysis:
    def __init__(self, trial: Trial) -> None:
        self.stable, self.candidate = Arm(), Arm()
        self._trial = trial

    @property
    def stuck_after_s(self) -> float:
        """When to stop waiting for the candidate, and ask the stable version."""
        return max(MIN_STUCK_S, 10 * max(self.stable.latencies)) if self.stable.latencies else math.inf

    def verdict(self) -> str:
        """Why to roll back, if that is called for."""
        trial, stable, candidate = self._trial, self.stable, self.candidate
        seen = len(candidate.failures)
        if seen >= trial.min_requests and candidate.error_percent - stable.error_percent > trial.max_error_percent:
            # Not its message, which may quote a request: this reason is logged, and shown to every tenant of the model.
            last = f", the last with {candidate.last_error.code.name}" if candidate.last_error else ""
            return f"it failed {sum(candidate.failures)} of {seen} requests{last}"
        if len(candidate.latencies) < trial.min_requests:
            return ""
        if 0 < trial.max_latency_ms < (slow_ms := 1000 * candidate.percentile_s(95)):
            return f"its 95th percentile is {slow_ms:.0f} ms, and the limit is {trial.max_latency_ms:g} ms"
        if trial.max_slowdown and len(stable.latencies) >= trial.min_requests:
            new_s, old_s = candidate.percentile_s(50), stable.percentile_s(50)
            if new_s > max(old_s * trial.max_slowdown, old_s + NOTICEABLE_S):
                return f"its median latency is {1000 * new_s:.0f} ms, and the stable version's {1000 * old_s:.0f} ms"
        return ""

"""One model's answers, cut into windows, and the rule that says when they are steady."""

import itertools
import statistics
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

MAX_KINDS_OF_ERROR = 20
LONG_SILENCE = 0.1  # of the time between two edges


@dataclass(frozen=True)
class Rule:
    warm_up_s: float = 1
    window_s: float = 1
    windows: int = 3  # how many must agree; a closed loop's figures are theirs
    tolerance: float = 0.1  # around their mean
    least_requests: int = 30  # in a window, which is lengthened until it has them
    most_s: float = 15  # after the warm-up
    timeout_s: float = 60  # for the requests that are still out at the end


class Answers:
    def __init__(self) -> None:
        self.sent = 0
        self.began = array("d")
        self.ended = array("d")
        self.errors = Counter[str]()

    @property
    def outstanding(self) -> int:
        return self.sent - len(self.ended) - self.errors.total()

    def fail(self, message: str, count: int = 1) -> None:
        known = message[:300] in self.errors or len(self.errors) < MAX_KINDS_OF_ERROR
        self.errors[message[:300] if known else "others"] += count

    def edge(self, now: float) -> "Edge":
        return Edge(now, self.sent, len(self.ended), self.ended[-1] if self.ended else now)

    def throughput(self, first: "Edge", last: "Edge") -> float:
        """From an answer to an answer, so that it matters little where an edge falls between two batches."""
        seconds, between_s = last.answered_at - first.answered_at, last.at - first.at
        if last.at - last.answered_at > LONG_SILENCE * between_s:  # if no pause was as long, the server has stalled
            times = [first.answered_at, *self.ended[first.answered : last.answered]]
            seconds = max(seconds, between_s - max((b - a for a, b in itertools.pairwise(times)), default=0))
        return (last.answered - first.answered) / seconds if seconds > 0 else 0

    def median_s(self, first: "Edge", last: "Edge") -> float:
        indexes = range(first.answered, last.answered, 1 + (last.answered - first.answered) // 2000)
        return statistics.median(self.ended[index] - self.began[index] for index in indexes) if indexes else 0

    def latencies(self, first: "Edge", last: "Edge") -> list[float]:
        """Of all that were due between the edges, however late their answers came. Sorted."""
        pairs = zip(self.began[first.answered :], self.ended[first.answered :], strict=True)
        return sorted(ended - began for began, ended in pairs if first.at <= began < last.at)


@dataclass(frozen=True)
class Edge:
    at: float
    sent: int
    answered: int
    answered_at: float  # the latest answer's time


def is_steady(answers: Answers, edges: Sequence[Edge], rule: Rule, open_loop: bool) -> bool:
    """In an open loop, chance decides each window's throughput, so only latency counts."""
    if len(edges) <= rule.windows:
        return False
    windows = list(zip(edges[-rule.windows - 1 :], edges[-rule.windows :], strict=False))
    for measure in [answers.median_s] if open_loop else [answers.median_s, answers.throughput]:
        mean = statistics.fmean(values := [measure(*window) for window in windows])
        if not mean or any(abs(value - mean) > rule.tolerance * mean for value in values):
            return False
    return not (open_loop and _is_climbing(answers, edges, rule))


def _is_climbing(answers: Answers, edges: Sequence[Edge], rule: Rule) -> bool:
    """A queue that grows for ever soon changes little, as a share, from one window to the next."""
    middle = (len(edges) - 1) // 2
    return answers.median_s(*edges[-2:]) > (1 + 2 * rule.tolerance) * answers.median_s(*edges[middle : middle + 2])
